// Pairs each send with its receive.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Adds a meeting for each pair among the graph's calls.
void MeetInTransfers(const Profile& profile, JobGraph& graph);

}  // namespace planetrace::report
