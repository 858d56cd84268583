// The agent's own thread, which finds the daemon and does what it says.
#pragma once

#include <cstdint>

namespace planetrace::agent {

// For the next `wait_ms`, AwaitFirstCapture holds its callers until the daemon has either started
// a capture of this process or shown that none is coming. With 0, it does so only while a capture
// is running, so that a short-lived process does not come and go unseen.
void StartControlThread(int64_t wait_ms);
void AwaitFirstCapture();
// If the process has just got a new rank, a running capture may now want it. This then returns
// true, and AwaitFirstCapture waits again.
bool ExpectCaptureOfNewRank();

void ResetControlAfterFork();

}  // namespace planetrace::agent
