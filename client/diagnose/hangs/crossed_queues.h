// Finds a deadlock in the order in which ranks have queued their collectives.
//
// NCCL's plugin shows when a host queues a collective, but not when it ends. A host runs ahead of
// its GPU, so in a deadlock every rank may have queued every call, and no count is behind. The
// order still tells. If each call has to end before its rank's next can, these two never get on:
//
//   rank 0   all_reduce 7 of A, all_reduce 7 of B
//   rank 1   all_reduce 7 of B, all_reduce 7 of A
//
// Calls of two groups may also run side by side, and then their order does no harm. So this counts
// only if the queues agreed for some steps, and the job stopped right after they first crossed.
#pragma once

#include <vector>

#include "client/diagnose/hangs/wait_graph.h"

namespace planetrace::report::hang {

// The meetings that the members are then stuck in. There are none unless all stand still and wait.
std::vector<Meeting> FindCrossedQueues(const Profile& profile, const Standing& standing);

}  // namespace planetrace::report::hang
