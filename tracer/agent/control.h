// The agent's own thread, which finds the daemon and passes its orders on to captures.h.
#pragma once

#include <cstdint>

namespace planetrace::agent {

// `wait_ms` is as for ExpectFirstCapture, in join_wait.h.
void StartControlThread(int64_t wait_ms);
void ResetControlAfterFork();

}  // namespace planetrace::agent
