// Finds each lane's calls, who meets whom in them, and how long each waits for the others.
#pragma once

#include "client/replay/job_graph.h"
#include "proto/scan/call_pattern.h"

namespace planetrace::report {

// Sets the graph's calls, by lane and then by start, with its meetings and measured transfer times.
void FindMeetings(const Profile& profile, const Job& job, JobGraph& graph);

}  // namespace planetrace::report
