#include "proto/base/text.h"

#include <utf8.h>

#include <algorithm>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace planetrace {
namespace {

bool IsPlain(char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.'; }

}  // namespace

std::string ValidUtf8(absl::string_view text) {
  // Nearly all text is ASCII, which is several times as quick to check.
  const auto* const rest =
      std::find_if(text.begin(), text.end(), [](char c) { return (c & 0x80) != 0; });
  if (utf8::is_valid(rest, text.end())) return std::string(text);
  // The library throws on a sequence cut short by the end of its input, so something must follow.
  const std::string padded = absl::StrCat(text, " ");
  std::string valid;
  utf8::replace_invalid(padded.begin(), padded.end(), std::back_inserter(valid));
  valid.pop_back();
  return valid;
}

std::string Printable(absl::string_view text) {
  const std::string valid = ValidUtf8(text);
  std::string printable;
  for (auto at = valid.begin(); at != valid.end();) {
    const uint32_t code = utf8::unchecked::next(at);
    if (code < 0x20 || (code >= 0x7f && code < 0xa0)) {
      absl::StrAppendFormat(&printable, "\\x%02x", code);
    } else {
      utf8::unchecked::append(code, std::back_inserter(printable));
    }
  }
  return printable;
}

std::string ShellWord(absl::string_view text) {
  const auto is_safe = [](char c) { return IsPlain(c) || c == '/' || c == ':' || c == '='; };
  if (!text.empty() && std::all_of(text.begin(), text.end(), is_safe)) return std::string(text);
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

std::string SafeFileName(absl::string_view text) {
  constexpr size_t kMaxLength = 128;
  std::string name(text.substr(0, kMaxLength));
  std::replace_if(
      name.begin(), name.end(), [](char c) { return !IsPlain(c); }, '_');
  if (name.empty() || name[0] == '.' || name[0] == '-') name.insert(0, "_");
  return name;
}

std::string RandomBytes(size_t count) {
  std::random_device source("/dev/urandom");
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(source());
  return bytes;
}

std::string RandomId() { return absl::BytesToHexString(RandomBytes(16)); }

}  // namespace planetrace
