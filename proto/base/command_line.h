// A command line may hold secrets, so by default only what says which program it is gets stored.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace planetrace {

// The program, and an interpreter's script or module: "python train.py", "python -m vllm", "./job".
// A process that has replaced its command line with a title keeps that, up to its first option.
std::string ProgramAndScript(absl::Span<const absl::string_view> arguments);

// The same for a command line whose arguments were joined with spaces.
std::string ProgramAndScriptOfText(absl::string_view command_line);

}  // namespace planetrace
