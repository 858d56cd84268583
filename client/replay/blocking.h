// Tells the time in which a rank waits for a call from the time in which it works beside it.
//
// A GPU shows this: it waits while it runs no other kernel. On the host, a call is taken to
// block from its start, unless the rank has been seen to enter another while it was open.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Sets Call::blocked_ps and is_hidden, RankStep::calls and has_gaps, and the graph's basis. It
// needs the meetings and the roles.
void FindBlocking(const Profile& profile, JobGraph& graph);

}  // namespace planetrace::report
