#pragma once

#include <vector>

#include "absl/container/inlined_vector.h"
#include "proto/base/contract.h"
#include "proto/scan/sampled_stacks.h"

namespace planetrace::report {

using RankRange = std::pair<int, int>;  // The first and the last.

// Which ranks spent time in each node of the code tree, or below it. A worker counts as its rank.
class CodeRanks {
 public:
  struct Use {
    absl::InlinedVector<RankRange, 2> ranks;  // In order.
    bool has_more_ranks = false;              // They were too scattered to keep.
    // Whose time is the longest. Each process with no rank counts as a rank of its own here.
    int top_rank = kNoRank;
    double top_ns = 0;
    double all_ns = 0;
  };

  // Charges `rank` with all the time that the tree and the samples have gained since the last call.
  void Charge(int rank, const Tree& code, const SampledStacks& samples);

  // Adds what `later` has charged in `later_code`, whose nodes are `nodes` here. That time must be
  // in `code` and `samples` by now, and be all that they have gained since the last charge.
  void Merge(const CodeRanks& later, const Tree& later_code, const std::vector<NodeId>& nodes,
             const Tree& code, const SampledStacks& samples);

  Use operator[](NodeId node) const { return node < uses_.size() ? uses_[node] : Use(); }

 private:
  std::vector<Use> uses_;
  std::vector<double> charged_ns_;  // Self times, by node.
};

}  // namespace planetrace::report
