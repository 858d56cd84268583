// The agent's threads. They are counted, because the job must behave as if they were not there:
// it ends when its own last thread does, and Python warns of a fork only if the job has threads.
#pragma once

#include <pthread.h>

#include <csignal>
#include <optional>

namespace planetrace::agent {

// Starts a thread that shares the calling thread's descriptors. It has every signal blocked, so
// that none meant for the job lands on it. Without `joinable`, it is detached.
bool StartThread(void (*run)(void*), void* argument, pthread_t* joinable = nullptr);

// How many threads the kernel counts in the process. Empty if there is no /proc.
std::optional<int> CountAllThreads();
// The same without the agent's. A main thread that has ended still counts. The answer may be too
// high while a thread of the agent starts or ends, but is never too low.
std::optional<int> CountJobThreads();

void ResetThreadsAfterFork();

class AllSignalsBlocked {
 public:
  AllSignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  AllSignalsBlocked(const AllSignalsBlocked&) = delete;
  AllSignalsBlocked& operator=(const AllSignalsBlocked&) = delete;
  ~AllSignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

}  // namespace planetrace::agent
