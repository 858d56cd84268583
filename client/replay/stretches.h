#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Sets Lane::stretches. `calls` are the lane's recorded ones, and `closed_segments` has, for each
// of the graph's calls, the segment that ends where it is entered.
void FindStretches(const Profile& profile, const JobGraph& graph, std::span<const Call> calls,
                   std::span<const int> closed_segments, Lane& lane);

}  // namespace planetrace::report
