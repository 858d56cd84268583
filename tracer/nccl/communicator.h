#pragma once

#include <atomic>
#include <cstdint>

#include "tracer/distributed/groups.h"
#include "tracer/nccl/open_collectives.h"

namespace planetrace::agent {

// The plugin's context for one NCCL communicator. Starts as all zeros.
struct Communicator {
  // Before v4 NCCL gives none of these four when it makes the communicator. Each event then holds
  // the id and the rank.
  uint64_t id;
  int ranks;
  int rank;
  char name[64];

  // The process group on whose behalf PyTorch has called it, if any.
  TorchGroupHandle torch_group;

  // NCCL 2.29.2 to 2.30.7 reports the call of a Broadcast, but not the collective.
  bool hides_broadcasts;

  bool asks_for_ends;              // kKernelChannel is set, and so it is for the life of the job.
  CommunicatorProgress* progress;  // May be null.

  // NCCL lets one thread at a time call a communicator, and these belong to that thread.
  uint64_t group_of_last_call;
  // Whether a graph, a transfer or a fused broadcast may have put NCCL's two counts of work apart
  // (activation_mask.h). Its kernel-channel events then come at the wrong times.
  bool has_unreliable_ends;

  // For each collective function. Replays of a graph are reported on another thread.
  struct Sequence {
    uint64_t next;             // One more than the last number that was recorded.
    uint64_t replays_counted;  // Replays that advanced the number because they asked for ends.
  } sequences[5];
};

// How many the process has now, without those that are known to have one rank.
inline constinit std::atomic<int> communicators_with_peers;

}  // namespace planetrace::agent
