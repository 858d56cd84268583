// Chooses the steps that are to be explained, and those that say what is usual: the same steps of
// the process's peers, or its own other steps.
#pragma once

#include <span>
#include <vector>

#include "client/diagnose/explain/explain.h"

namespace planetrace::report::explain {

// Some steps of one process.
struct Excerpt {
  int process = 0;
  std::vector<Interval> windows;  // In order, and apart.
  double steps = 0;               // 0 if the process has none.
  analysis::StepParts parts;
  // What its times are multiplied by, to stand for as many steps, or for as much time, as those
  // that are to be explained.
  double per_step = 1;
  double per_time = 1;

  double ns() const;
};

struct Comparison {
  std::vector<Excerpt> own;
  std::vector<std::vector<Excerpt>> usual;  // Their median counts.
};

// Both cover only training.
Comparison CompareWithPeers(const Profile& profile, int process, const std::vector<int>& peers);
Comparison CompareWithOtherSteps(const Profile& profile, std::span<const Stall> stalls);

}  // namespace planetrace::report::explain
