// Turns NCCL's profiler events into records, each of which may claim a kernel launch.
//
// For one call, a thread sees the following. Those in brackets are new in v5.
//
//   [GroupApi] [CollApi or P2pApi] ... [KernelLaunch]   Group ( Coll or P2p ... )
//
// A Group is one kernel, into which NCCL may fuse several operations. That kernel is labelled with
// the first of them. In a CUDA graph, and for a while after one, the Group comes from a CUDA
// callback thread instead, when the GPU reaches the kernel.
#pragma once

#include <cstdint>

#include "tracer/nccl/plugin_abi.h"

namespace planetrace::agent {

// Starts as all zeros.
struct Communicator {
  uint64_t id;
  int ranks;  // 0 before v4.
  int rank;
  bool hides_broadcasts;  // They have a CollApi event and no other.
  char name[64];
  // For each function, one more than the last sequence number that was recorded.
  uint64_t next_sequence[8];
};

// Returns the event's handle, which is never null: NCCL would not report its children.
void* OnNcclEventStart(int version, Communicator* communicator, const nccl::EventHead& event);
void OnNcclEventStop(void* handle);

}  // namespace planetrace::agent
