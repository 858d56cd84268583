#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "server/stacks/native_frame.h"

namespace planetrace {

// Demangles a symbol, and leaves out parameters, template arguments and the suffixes of a
// compiler's clones: "std::vector::push_back". So overloads and instances of a template share one
// name.
std::string ShortFunctionName(absl::string_view symbol);

// The role of code in that file, unless its name says otherwise. A program of another name that
// has CPython linked in is known only by its symbols.
CodeRole RoleOfLibrary(absl::string_view path);
// `name` is the short name of `symbol`.
CodeRole RoleOfFunction(absl::string_view symbol, absl::string_view name, CodeRole library);

inline constexpr absl::string_view kInterpreterLoopSymbol = "_PyEval_EvalFrameDefault";

}  // namespace planetrace
