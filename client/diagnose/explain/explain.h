// Says what a process was doing in the time that it lost, and what to try.
//
// Each function sets the finding's `cause`, `causes` and `advice`, adds to its evidence, and ends
// its summary with the place, as in ", in data.py:3 read_shard".
#pragma once

#include <span>
#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// For a process that works `lost_ns` longer than `peers` in all, a little in every step.
void ExplainSlowRank(const Profile& profile, int process, const std::vector<int>& peers,
                     double lost_ns, Finding& finding);

// One step in which a process worked much longer than it usually does.
struct Stall : Interval {
  int process = 0;
  int64_t lost_ps = 0;
};

// Compares those steps with the other steps of the same processes. The longest stall comes first.
void ExplainStalls(const Profile& profile, std::span<const Stall> stalls, Finding& finding);

}  // namespace planetrace::report
