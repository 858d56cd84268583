// Turns NCCL's profiler events into records. One ncclAllReduce gives the events below, from top to
// bottom. Those in brackets exist from interface v5 on.
//
//   [GroupApi] starts      the job's call, or its outermost ncclGroupStart
//     [CollApi]            one for each call in the group; P2pApi for a send or receive
//     [KernelLaunch]       around the launch
//     Group                one kernel, with all the operations that NCCL has fused into it
//       Coll               one for each of them, when it is queued; P2p for a send or receive
//   [GroupApi] stops
//   KernelCh ...           on the proxy thread, as each of the kernel's channels runs
//
// KernelLaunch and Group come from a thread of NCCL's if the communicator is non-blocking. In a
// CUDA graph, and for a while after one, Group comes from a CUDA callback thread when the GPU
// reaches the kernel.
//
// Each Coll and P2p becomes a record. The first of a Group also says which kernel launch it belongs
// to, so that the daemon can label that kernel.
#pragma once

#include "tracer/nccl/communicator.h"
#include "tracer/nccl/plugin_abi.h"

namespace planetrace::agent {

// Returns the event's handle, which is never null: NCCL would not report the event's children.
void* OnNcclEventStart(int interface, Communicator* communicator, const nccl::EventHead& event);
void OnNcclEventStop(void* handle);

}  // namespace planetrace::agent
