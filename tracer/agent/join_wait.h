// Holds the job back for a moment, so that a capture which is running already gets the first events
// of a process that has just started, or has just learned its rank.
//
// The job waits until the daemon has answered a hello that shows the process as it is now, and the
// captures that came of that have started. Hellos are told apart by their IdentityVersion.
#pragma once

#include <cstdint>

namespace planetrace::agent {

// These are for the job's threads.

// Before the control thread starts. The job will wait `wait_ms` at most. With 0, it waits only if a
// capture is running.
void ExpectFirstCapture(int64_t wait_ms);
// If the process has just got a new rank, a running capture may now want it. This then returns
// true, and AwaitCaptures waits again.
bool ExpectCaptureOfNewRank();
void AwaitCaptures();
void ResetJoinWaitAfterFork();

// These are for the control thread.

// No more captures are coming for the process as it was at that version.
void EndJoinWait(uint32_t identity_version);
bool JobWaitsToJoin();
// Whether the job has gone on without the captures that are starting now.
bool JobGaveUpWaitingToJoin();

// For any thread: whether the job is being held back just now, or is about to be.
bool JobIsWaitingToJoin();

}  // namespace planetrace::agent
