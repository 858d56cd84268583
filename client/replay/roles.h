// Works out which lanes do the same work.
//
// In a pipeline, a stage cannot send anything before it has received from the stage before. So the
// lane from which a step's first receive comes, if that ends before the first send begins, is one
// stage earlier. Each lane tells this by its own clock.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Sets the graph's roles and each lane's. It needs the meetings.
void AssignRoles(const Profile& profile, const Job& job, JobGraph& graph);

}  // namespace planetrace::report
