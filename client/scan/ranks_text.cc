#include "client/scan/ranks_text.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace planetrace::report {
namespace {

std::string RangesText(const std::vector<RankRange>& ranges) {
  constexpr size_t kMaxListed = 12;
  std::vector<std::string> items;
  int64_t unlisted = 0;
  for (const auto& [first, last] : ranges) {
    if (items.size() == kMaxListed) {
      unlisted += int64_t{last} - first + 1;
    } else {
      items.push_back(first == last ? absl::StrCat(first) : absl::StrCat(first, "-", last));
    }
  }
  const bool is_one = ranges.size() == 1 && ranges[0].first == ranges[0].second;
  return absl::StrCat(is_one ? "rank " : "ranks ", absl::StrJoin(items, ", "),
                      unlisted > 0 ? absl::StrCat(" and ", unlisted, " more") : "");
}

}  // namespace

std::string RanksText(const std::vector<int>& sorted_ranks) {
  std::vector<RankRange> ranges;
  for (const int rank : sorted_ranks) {
    if (ranges.empty() || ranges.back().second != rank - 1) ranges.emplace_back(rank, rank);
    ranges.back().second = rank;
  }
  return RangesText(ranges);
}

std::string UncapturedRanksText(const Job& job) {
  return absl::StrCat(RangesText(job.uncaptured_ranks), " of ", job.world_size,
                      job.label.empty() ? "" : " in ", job.label);
}

}  // namespace planetrace::report
