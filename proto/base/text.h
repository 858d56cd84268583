#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace {

// Replaces what is not UTF-8, which would make protobuf reject a whole file, with U+FFFD.
std::string ValidUtf8(absl::string_view text);

// Spells out control characters, so that other people's text cannot drive a terminal.
std::string Printable(absl::string_view text);

// `text` as one word of a shell command.
std::string ShellWord(absl::string_view text);

// A file name made from `text` that cannot leave its folder or hide in it.
std::string SafeFileName(absl::string_view text);

// Unpredictable bytes, and the same as hexadecimal digits.
std::string RandomBytes(size_t count);
std::string RandomId();

}  // namespace planetrace
