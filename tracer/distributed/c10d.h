// Stands in front of a few functions of c10d, the C++ half of torch.distributed. Whoever issues a
// collective on gloo, be it Python, DDP's reducer or compiled code, goes through them:
//
//   the caller's thread                                       one of the group's worker threads
//   ProcessGroupGloo::allreduce   its name and tensors
//     nextTag                     the group's own count
//     enqueue(work)               it is open   ------------>  finishWorkGloo(work)   it has ended
//
//   ProcessGroupGloo::send        returns a work, which is open from the call
//   Work::finish(work)            called by the job's wait(), which alone learns of the end
//
// PyTorch's own callbacks would not do. Those for c10d's operators come only with a callback on
// every operator, and its "gloo:" ranges know no group and leave out the wait for a worker.
//
// The wrappers read no field of a c10d object, pass everything on unchanged, and hold nothing that
// an exception would have to release on its way through them.
#pragma once

#include "tracer/distributed/groups.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// With the GIL, before the job's first collective. It wraps them once, for the life of the process.
// Returns whether they are wrapped.
bool WrapC10d();

// What a capture lacks and why, as a sentence for the user. Null if nothing, or before WrapC10d.
const char* C10dShortcoming();

// For NCCL's plugin, which is not told on whose behalf NCCL is called. PyTorch asks a group for its
// backend just before each call, so this returns the group that the calling thread last asked, and
// forgets it. Null if there is none.
TorchGroup* TakeCallingTorchGroup();

}  // namespace planetrace::agent

#pragma GCC visibility pop
