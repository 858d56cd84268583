#include "proto/scan/code_ranks.h"

#include <algorithm>
#include <utility>

namespace planetrace::report {
namespace {

constexpr size_t kMaxRankRanges = 32;

void AddRanks(RankRange added, CodeRanks::Use& use) {
  auto& ranges = use.ranks;
  const auto first = std::partition_point(ranges.begin(), ranges.end(),
                                          [&](auto& one) { return one.second < added.first - 1; });
  const auto end = std::partition_point(first, ranges.end(),
                                        [&](auto& one) { return one.first - 1 <= added.second; });
  if (first != end) {
    *first = {std::min(first->first, added.first), std::max(end[-1].second, added.second)};
    ranges.erase(first + 1, end);
  } else if (ranges.size() < kMaxRankRanges) {
    ranges.insert(first, added);
  } else {
    use.has_more_ranks = true;
  }
}

double OwnNsOf(NodeId id, const Tree& code, const SampledStacks& samples) {
  return ToNs(code[id].self_ps - code[id].overlap_ps) + samples.SelfNsOf(id);
}

}  // namespace

void CodeRanks::Charge(int rank, const Tree& code, const SampledStacks& samples) {
  uses_.resize(code.size());
  charged_ns_.resize(code.size());
  std::vector<double> gained_ns(code.size());
  for (NodeId id = kRoot + 1; id < code.size(); ++id) {
    const double ns = OwnNsOf(id, code, samples);
    gained_ns[id] = ns - std::exchange(charged_ns_[id], ns);
  }
  code.SumUpwards(gained_ns);
  for (NodeId id = kRoot + 1; id < code.size(); ++id) {
    if (gained_ns[id] <= 0) continue;
    Use& use = uses_[id];
    if (rank >= 0) AddRanks({rank, rank}, use);
    use.all_ns += gained_ns[id];
    if (gained_ns[id] <= use.top_ns) continue;
    use.top_ns = gained_ns[id];
    use.top_rank = rank;
  }
}

void CodeRanks::Merge(const CodeRanks& later, const Tree& later_code,
                      const std::vector<NodeId>& nodes, const Tree& code,
                      const SampledStacks& samples) {
  uses_.resize(code.size());
  charged_ns_.resize(code.size());
  for (NodeId id = kRoot + 1; id < later.uses_.size(); ++id) {
    const NodeId node = nodes[id];
    charged_ns_[node] = OwnNsOf(node, code, samples);
    // In a full tree it became part of its parent, whose use includes it.
    if (node == nodes[later_code[id].parent]) continue;
    const Use& added = later.uses_[id];
    Use& use = uses_[node];
    for (const RankRange& range : added.ranks) AddRanks(range, use);
    use.has_more_ranks = use.has_more_ranks || added.has_more_ranks;
    use.all_ns += added.all_ns;
    if (added.top_ns <= use.top_ns) continue;
    use.top_ns = added.top_ns;
    use.top_rank = added.top_rank;
  }
}

}  // namespace planetrace::report
