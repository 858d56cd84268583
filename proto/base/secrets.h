#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace planetrace {

inline constexpr char kTokenVariable[] = "PLANETRACE_TOKEN";
inline constexpr char kTokenHeader[] = "authorization";
inline constexpr char kTokenPrefix[] = "Bearer ";

// `text` without a BOM and white space around it, if that is one line of printable ASCII.
std::optional<std::string> CleanToken(absl::string_view text);

// The token in `file`, or without a file the one in the environment, which may be none.
absl::StatusOr<std::string> LoadToken(const std::string& file);

// A PEM file's text. No path gives no text.
absl::StatusOr<std::string> LoadPem(const std::string& file);

}  // namespace planetrace
