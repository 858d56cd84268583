#include "client/session/fold_hosts.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr size_t kMostDigits = 18;  // Of a number that a host list takes.
constexpr size_t kMostBriefBytes = 160;
constexpr size_t kMostRankRanges = 16;

// Text and numbers in turn, with text first and last: "rack", "1", "n", "04", "". Once it is
// folded, a number may be ranges in brackets.
using NameParts = std::vector<std::string>;

NameParts PartsOfName(absl::string_view name) {
  // Brackets do not nest, so an IPv6 address stays as it is.
  if (absl::StrContains(name, '[')) return {std::string(name)};
  NameParts parts(1);
  while (!name.empty()) {
    const size_t digits = std::min(name.find_first_not_of("0123456789"), name.size());
    const absl::string_view piece = name.substr(0, std::max<size_t>(digits, 1));
    if (digits == 0 || digits > kMostDigits) {
      absl::StrAppend(&parts.back(), piece);
    } else {
      parts.insert(parts.end(), {std::string(piece), ""});
    }
    name.remove_prefix(piece.size());
  }
  return parts;
}

bool IsLowerNumber(const std::string& a, const std::string& b) {
  return a.size() != b.size() ? a.size() < b.size() : a < b;
}

// "[01-16,20]", or the one number. A range pads its numbers to the length of its first.
std::string FoldNumbers(std::vector<std::string> numbers) {
  if (numbers.size() == 1) return numbers[0];
  std::ranges::sort(numbers, IsLowerNumber);
  std::vector<std::string> ranges;
  for (size_t first = 0, end = 0; first < numbers.size(); first = end) {
    const auto width = static_cast<int>(numbers[first].size());
    int64_t number = std::stoll(numbers[first]);
    end = first + 1;
    while (end < numbers.size() && numbers[end] == absl::StrFormat("%0*d", width, ++number)) ++end;
    ranges.push_back(end == first + 1 ? numbers[first] : numbers[first] + "-" + numbers[end - 1]);
  }
  return absl::StrCat("[", absl::StrJoin(ranges, ","), "]");
}

// Joins the names that differ in nothing but their part `at`.
void FoldPart(size_t at, std::vector<NameParts>& names) {
  std::map<NameParts, std::vector<std::string>> numbers_by_rest;
  for (NameParts& name : names) {
    std::string number = std::exchange(name[at], "");
    numbers_by_rest[std::move(name)].push_back(std::move(number));
  }
  names.clear();
  for (auto& [rest, numbers] : numbers_by_rest) {
    names.emplace_back(rest)[at] = FoldNumbers(std::move(numbers));
  }
}

void SortAndDropRepeats(std::vector<std::string>& names) {
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
}

}  // namespace

std::string FoldHosts(const std::vector<std::string>& names) {
  std::map<size_t, std::vector<NameParts>> by_part_count;
  for (const std::string& name : std::set(names.begin(), names.end())) {
    NameParts parts = PartsOfName(name);
    by_part_count[parts.size()].push_back(std::move(parts));
  }
  std::vector<std::string> patterns;
  for (auto& [count, alike] : by_part_count) {
    for (size_t after = count - 1; after > 0 && alike.size() > 1; after -= 2) {
      FoldPart(after - 1, alike);
    }
    for (const NameParts& parts : alike) patterns.push_back(absl::StrJoin(parts, ""));
  }
  std::ranges::sort(patterns);
  return absl::StrJoin(patterns, ",");
}

std::string BriefHosts(std::vector<std::string> names) {
  SortAndDropRepeats(names);
  if (names.size() <= kMostUnfolded) return absl::StrJoin(names, ", ");
  const size_t all = names.size();
  std::string text = FoldHosts(names);
  while (text.size() > kMostBriefBytes && names.size() > 1) {
    names.resize(names.size() / 2);
    text = FoldHosts(names);
  }
  if (names.size() == all) return text;
  return absl::StrCat(text, " and ", FormatCount(all - names.size()), " more");
}

std::string BriefRanks(const std::set<int32_t>& ranks) {
  std::vector<std::string> ranges;
  auto next = ranks.begin();
  while (next != ranks.end() && ranges.size() < kMostRankRanges) {
    const int32_t first = *next++;
    int32_t last = first;
    while (next != ranks.end() && *next - 1 == last) last = *next++;
    ranges.push_back(first == last ? absl::StrCat(first) : absl::StrCat(first, "-", last));
  }
  std::string text = absl::StrJoin(ranges, ",");
  if (next == ranks.end()) return text;
  return absl::StrCat(text, " and ", FormatCount(std::distance(next, ranks.end())), " more");
}

}  // namespace planetrace
