// Tells the code that a job's author wrote from the code that they installed.
#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"

namespace planetrace::analysis {

enum class CodeOrigin : uint8_t { kJob, kPackage, kStandardLibrary };

// Judges by where a Python source file lies. Code with no file, such as a notebook's cell, is the
// job's.
CodeOrigin OriginOfPythonFile(absl::string_view path);

}  // namespace planetrace::analysis
