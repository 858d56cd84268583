// Follows collectives from their launch to their end, and records each end.
//
// NCCL stops a collective's own event as soon as the collective is queued. The work itself runs on
// several channels, and NCCL's proxy thread reports one kernel-channel event for each, possibly
// before that stop or long after the capture. The collective has ended when the last has stopped.
//
// Collectives are kept in a fixed table and known by numbers that are never used twice, so a late
// callback finds nothing to change. No function here blocks or allocates.
#pragma once

#include <cstdint>

namespace planetrace::agent {

// How far one communicator has got.
struct CommunicatorProgress;

// Null if the process has too many communicators. This one's collectives then have no ends.
CommunicatorProgress* FollowCommunicator();
// For a communicator that is destroyed or aborted. It ends the collectives that are still open.
void ReleaseCommunicator(CommunicatorProgress& communicator);

// Returns the collective's number, or 0 if too many are open. `kernel` grows with each kernel that
// NCCL launches, and is the same for collectives that were fused into one.
uint64_t OpenCollective(CommunicatorProgress& communicator, uint64_t kernel, uint8_t channels);
void OnChannelStart(uint64_t collective);
void OnChannelStop(uint64_t collective);

// The other two are for the tracer's thread.

// Ends the collectives that are over although NCCL has not said so for every channel, and retries
// the ends that found the buffer full. Returns whether a second call, a little later, may end more.
bool SettleCollectives();
bool HasUnwrittenCollectiveEnds();

}  // namespace planetrace::agent
