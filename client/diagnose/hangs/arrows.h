// Sums up a wait graph of any size in a few arrows.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/findings.h"
#include "client/diagnose/hangs/hang_verdict.h"

namespace planetrace::report::hang {

// All that wait for the hang, directly or through others, the nearest first. Ranks that are as far
// from it, in the same kind of call, share an arrow.
std::vector<Wait> ArrowsTo(const Profile& profile, const WaitGraph& graph, const Hang& hang);

// From indexes into Standing::members to indexes into Profile::processes, each once and in order.
std::vector<int> ProcessesOf(const Standing& standing, const std::vector<int>& members);

}  // namespace planetrace::report::hang
