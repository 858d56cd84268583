// Chooses the processes and the steps that a job's graph holds.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Sets the graph's lanes with their steps, and whether it has unseen ranks.
void ChooseLanes(const Profile& profile, const Job& job, const Interval& time, JobGraph& graph);

}  // namespace planetrace::report
