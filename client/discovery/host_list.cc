#include "client/discovery/host_list.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/discovery/target.h"
#include "proto/base/address.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kMaxPatternBytes = 1 << 20;
constexpr size_t kMaxAddressBytes = 300;

// Splits at commas and spaces that are outside brackets.
std::vector<absl::string_view> SplitPatterns(absl::string_view text) {
  std::vector<absl::string_view> patterns;
  bool in_brackets = false;
  size_t start = 0;
  for (size_t at = 0; at <= text.size(); ++at) {
    if (at < text.size()) {
      if (text[at] == '[' || text[at] == ']') in_brackets = text[at] == '[';
      if (in_brackets || (text[at] != ',' && !absl::ascii_isspace(text[at]))) continue;
    }
    if (at > start) patterns.push_back(text.substr(start, at - start));
    start = at + 1;
  }
  return patterns;
}

struct NumberRange {
  int64_t first = 0;
  int64_t last = 0;
  int digits = 0;
};

absl::StatusOr<NumberRange> ParseNumberRange(absl::string_view text) {
  static const LazyRE2 kRange = {R"(\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?)"};
  std::string first;
  std::string last;
  NumberRange range;
  if (RE2::FullMatch(std::string(text), *kRange, &first, &last) &&
      absl::SimpleAtoi(first, &range.first) &&
      absl::SimpleAtoi(last.empty() ? first : last, &range.last) && range.first <= range.last) {
    range.digits = static_cast<int>(first.size());
    return range;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "'", text.substr(0, 80), "' is not a rising range of numbers: write it like gpu[01-16,20]"));
}

}  // namespace

absl::Status HostList::Add(absl::string_view text) {
  for (absl::string_view pattern : SplitPatterns(text)) {
    if (pattern.size() > kMaxPatternBytes) return absl::OutOfRangeError("a host list is too long");
    const bool is_xla = absl::ConsumePrefix(&pattern, kXlaScheme);
    if (is_xla && !RE2::FullMatch(std::string(pattern), R"((\[.*\]|[^:]+):[^:]+)")) {
      return absl::InvalidArgumentError("a profiler server needs its port, like xla://node1:9999");
    }
    size_t added = addresses_.size();
    RETURN_IF_ERROR(AddPattern("", pattern));
    while (is_xla && added < addresses_.size()) addresses_[added++].insert(0, kXlaScheme);
  }
  return absl::OkStatus();
}

absl::Status HostList::AddPattern(const std::string& done, absl::string_view rest) {
  const size_t open = rest.find('[');
  const size_t close = rest.find(']', open);
  const absl::string_view ranges =
      close == rest.npos ? "" : rest.substr(open + 1, close - open - 1);
  if (done.empty() && open == 0 && absl::StrContains(ranges, ':')) {  // An IPv6 address.
    return AddPattern(std::string(rest.substr(0, close + 1)), rest.substr(close + 1));
  }
  if (close == rest.npos || done.size() > kMaxAddressBytes) {
    if (addresses_.size() == kMaxHosts) {
      return absl::OutOfRangeError("that is more than the limit of " + Plural(kMaxHosts, "host"));
    }
    ASSIGN_OR_RETURN(Address address, ParseAddress(absl::StrCat(done, rest), default_port_));
    if (address.port == 0) return absl::InvalidArgumentError(address.host + " has the port 0");
    addresses_.push_back(address.ToString());
    return absl::OkStatus();
  }
  for (const absl::string_view item : absl::StrSplit(ranges, ',')) {
    ASSIGN_OR_RETURN(const NumberRange range, ParseNumberRange(item));
    for (int64_t number = range.first; number <= range.last; ++number) {
      RETURN_IF_ERROR(
          AddPattern(absl::StrFormat("%s%s%0*d", done, rest.substr(0, open), range.digits, number),
                     rest.substr(close + 1)));
    }
  }
  return absl::OkStatus();
}

absl::Status HostList::AddFileLine(absl::string_view line) {
  // This matches what is to be ignored: comments, "slots=8", and ssh's "user@".
  static const LazyRE2 kExtras = {R"(#.*|[\s,][\w-]+\s*=\s*\S*|[\w.-]+@)"};
  static const LazyRE2 kCount = {R"(\d+)"};
  static const LazyRE2 kLowPort = {R"(([\w.-]+):(\d\d?|1\d\d|2[0-5]\d))"};
  std::string text = absl::StrReplaceAll(line, {{"\uFEFF", ""}, {"\u00A0", " "}, {"\"", ""}});
  RE2::GlobalReplace(&text, *kExtras, " ");
  bool is_first = true;
  for (const absl::string_view view : SplitPatterns(text)) {
    const std::string word(view);
    if (!std::exchange(is_first, false) && RE2::FullMatch(word, *kCount)) {
      int count = 0;
      if (absl::SimpleAtoi(word, &count) && count <= 1024) continue;  // "node1 8", as LSF has it.
      return absl::InvalidArgumentError(
          absl::StrCat("if ", word, " is a port, join it to its host with a colon"));
    }
    if (std::string host, port; RE2::FullMatch(word, *kLowPort, &host, &port) && port != "80") {
      return absl::InvalidArgumentError(absl::StrFormat(
          "'%s' is unclear: if %s counts processes write '%s slots=%s', if it is a port use --port",
          word, port, host, port));
    }
    RETURN_IF_ERROR(Add(word));
  }
  return absl::OkStatus();
}

absl::Status HostList::AddFile(absl::string_view content, const std::string& file_name) {
  if (absl::StrContains(content, '\0')) {
    return absl::InvalidArgumentError(file_name + " is UTF-16 or is no text: save it as UTF-8");
  }
  const size_t before = addresses_.size();
  const std::string text = absl::StrReplaceAll(content, {{"\r\n", "\n"}, {"\r", "\n"}});
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    if (const absl::Status status = AddFileLine(line); !status.ok()) {
      return {status.code(), absl::StrCat(file_name, " line ", number, ": ", status.message())};
    }
  }
  if (addresses_.size() == before) return absl::InvalidArgumentError(file_name + " names no host");
  return absl::OkStatus();
}

std::vector<std::string> HostList::Unique() const {
  absl::flat_hash_set<std::string> seen;
  std::vector<std::string> unique;
  for (const std::string& address : addresses_) {
    if (seen.insert(absl::AsciiStrToLower(address)).second) unique.push_back(address);
  }
  return unique;
}

}  // namespace planetrace
