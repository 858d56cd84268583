// Tells the time in which a rank waits for a call from the time in which it works beside it.
//
// A GPU shows this: it waits from the end of its last kernel on. On the host, a call is taken to
// block from its start, unless the rank has been seen to enter another while it was open.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Sets Call::blocked_ps and is_hidden, RankStep::calls and has_gaps, and the graph's basis. It
// needs the meetings and the roles.
void FindBlocking(const Profile& profile, JobGraph& graph);

// When the kernels that began before this GPU call ended were over.
int64_t GpuWorkUntilPs(const ProcessProfile& process, const Collective& event);

}  // namespace planetrace::report
