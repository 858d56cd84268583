#include "proto/scan/code_ranks.h"

#include <algorithm>
#include <utility>

namespace planetrace::report {
namespace {

constexpr size_t kMaxRankRanges = 32;

void AddRank(int rank, CodeRanks::Use& use) {
  auto& ranges = use.ranks;
  const auto range = std::partition_point(ranges.begin(), ranges.end(),
                                          [&](auto& one) { return one.second < rank - 1; });
  if (range != ranges.end() && range->first - 1 <= rank) {
    *range = {std::min(range->first, rank), std::max(range->second, rank)};
    if (range + 1 != ranges.end() && range[1].first - 1 == range->second) {
      range->second = range[1].second;
      ranges.erase(range + 1);
    }
  } else if (ranges.size() < kMaxRankRanges) {
    ranges.insert(range, {rank, rank});
  } else {
    use.has_more_ranks = true;
  }
}

}  // namespace

void CodeRanks::Charge(int rank, const Tree& code, const SampledStacks& samples) {
  uses_.resize(code.size());
  charged_ns_.resize(code.size());
  std::vector<double> gained_ns(code.size());
  for (NodeId id = kRoot + 1; id < code.size(); ++id) {
    const double ns = ToNs(code[id].self_ps - code[id].overlap_ps) + samples.SelfNsOf(id);
    gained_ns[id] = ns - std::exchange(charged_ns_[id], ns);
  }
  code.SumUpwards(gained_ns);
  for (NodeId id = kRoot + 1; id < code.size(); ++id) {
    if (gained_ns[id] <= 0) continue;
    Use& use = uses_[id];
    if (rank >= 0) AddRank(rank, use);
    use.all_ns += gained_ns[id];
    if (gained_ns[id] <= use.top_ns) continue;
    use.top_ns = gained_ns[id];
    use.top_rank = rank;
  }
}

}  // namespace planetrace::report
