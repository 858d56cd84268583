#include "proto/base/secrets.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "proto/base/contract.h"
#include "proto/base/file.h"
#include "proto/base/status.h"

namespace planetrace {

std::optional<std::string> CleanToken(absl::string_view text) {
  const absl::string_view token = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\uFEFF"));
  if (!std::all_of(token.begin(), token.end(), absl::ascii_isprint)) return std::nullopt;
  return std::string(token);
}

absl::StatusOr<std::string> LoadToken(const std::string& file) {
  constexpr size_t kMaxTokenBytes = 4096;
  std::string text = Environment(kTokenVariable);
  if (!file.empty()) {
    ASSIGN_OR_RETURN(text, ReadFile(file, kMaxTokenBytes));
  }
  const std::optional<std::string> token = CleanToken(text);
  if (token == "" && !file.empty()) {
    return absl::InvalidArgumentError("the token file " + file + " is empty");
  }
  if (!token) {
    return absl::InvalidArgumentError(
        absl::StrCat("the token in ", file.empty() ? kTokenVariable : file,
                     " must be one line of printable ASCII, saved as UTF-8"));
  }
  return *token;
}

absl::StatusOr<std::string> LoadPem(const std::string& file) {
  if (file.empty()) return "";
  ASSIGN_OR_RETURN(std::string text, ReadFile(file, 4 << 20));
  if (!absl::StrContains(text, "-----BEGIN ")) {
    return absl::InvalidArgumentError(file + " is not a PEM file: it has no BEGIN line");
  }
  return text;
}

}  // namespace planetrace
