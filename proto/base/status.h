#pragma once

#include <cerrno>
#include <string>
#include <system_error>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status failure = (expression); !failure.ok()) return failure; \
  } while (false)

#define PLANETRACE_PASTE_TOKENS(a, b) a##b
#define PLANETRACE_PASTE(a, b) PLANETRACE_PASTE_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses)
#define PLANETRACE_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                   \
  if (!result.ok()) return result.status();                     \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, expression) \
  PLANETRACE_ASSIGN_OR_RETURN(PLANETRACE_PASTE(result_, __LINE__), target, expression)

namespace planetrace {

// "`action`: what errno says".
inline absl::Status ErrnoError(const std::string& action, int error = errno) {
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat(action, ": ", std::generic_category().message(error))};
}

inline std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

}  // namespace planetrace
