// The daemon's long-running work is written as steps that say when they want to run again, and its
// waiting goes through this file. Tests pass in a scheduler with no threads and a clock of its own.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace planetrace {

struct Pause {
  absl::Duration duration = absl::InfiniteDuration();
  // If set, another process may end the pause as well: see abi::Header::doorbell.
  std::atomic<uint32_t>* doorbell = nullptr;
};

// Destroying it waits for a step that is running, so a step must not destroy its own task.
class Task {
 public:
  virtual ~Task() = default;
  // Has the step run soon, or once more if it is running now. Any thread may call it.
  virtual void Wake() = 0;
};

// This one gives each task a thread, but none while the task pauses for ever.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  // The step first runs when the task is woken.
  virtual std::unique_ptr<Task> NewTask(std::function<Pause()> step);
  // Like absl::Mutex::AwaitWithTimeout.
  virtual bool Await(absl::Mutex& mutex, const absl::Condition& condition, absl::Duration timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return mutex.AwaitWithTimeout(condition, timeout);
  }
  // It goes through Await, so that a test's scheduler runs the tasks meanwhile.
  void Sleep(absl::Duration duration) {
    const bool never = false;
    absl::Mutex unshared;
    const absl::MutexLock lock(&unshared);
    Await(unshared, absl::Condition(&never), duration);
  }
};

}  // namespace planetrace
