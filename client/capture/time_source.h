#pragma once

#include <cstdint>
#include <functional>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace planetrace {

// The clock of a capture, and every way in which its threads wait. Tests pass in a simulated one,
// which has to know of all threads so that it can skip ahead when none of them can run.
class TimeSource {
 public:
  // ClientNowNs, and the system's own threads.
  static TimeSource& Real();

  virtual ~TimeSource() = default;

  // Nanoseconds since 1970. It never steps.
  virtual int64_t NowNs() const = 0;
  virtual void SleepFor(absl::Duration duration) = 0;
  // Waits until `is_done`, or until `deadline_ns`. Whoever changes what `is_done` reads holds
  // `mutex` and signals `changed`.
  virtual void Await(absl::Mutex& mutex, absl::CondVar& changed, absl::FunctionRef<bool()> is_done,
                     int64_t deadline_ns) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) = 0;

  virtual std::thread StartThread(std::function<void()> body) = 0;
  virtual void Join(std::thread& thread) = 0;
};

}  // namespace planetrace
