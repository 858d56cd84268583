#pragma once

#include "absl/synchronization/mutex.h"
#include "server/convert/timeline.h"
#include "server/recording/machine_clock.h"

namespace planetrace {

// The counter if it runs at one rate and in step on all cores, else the monotonic clock.
abi::ClockKind BestClockKind();

// The one clock of all recordings. It starts at the wall clock's time and then counts the agents'
// ticks, so it never steps. Any thread may use it.
//
// The rate of the ticks is first measured over 20 ms. Whoever reads the clock measures it again
// when that is due, over up to two hours. A new rate takes
// effect a little in the future, and differs from the old by very little. Times that were worked
// out before therefore stand, and a client may take the rate to be constant through a capture.
class DaemonClock {
 public:
  DaemonClock(const MachineClock& machine, abi::ClockKind kind);

  struct Reading {
    int64_t now_ns;
    TickScale scale;  // Good for the ticks of the recent past and of the next second.
  };
  Reading Read();
  int64_t NowNs() { return Read().now_ns; }

  // What to add to this clock to get the wall clock's time, which may have been set or slewed since
  // the daemon started. It stays the same while the two keep step, so captures can share frames.
  int64_t ShiftToWallNs();

  abi::ClockKind kind() const { return kind_; }

 private:
  struct Sample {
    uint64_t ticks = 0;
    int64_t time_ns = 0;
  };

  Sample SampleOf(int64_t (MachineClock::*read)() const) const;
  void Refresh() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  double NextRate(Sample now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const MachineClock& machine_;
  const abi::ClockKind kind_;

  absl::Mutex mutex_;
  TickScale scale_ ABSL_GUARDED_BY(mutex_);
  int64_t shift_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  // Samples of the steady clock. The rate is measured from `base_`, which `next_base_` will
  // replace.
  Sample base_ ABSL_GUARDED_BY(mutex_);
  Sample next_base_ ABSL_GUARDED_BY(mutex_);
  Sample last_ ABSL_GUARDED_BY(mutex_);
  int64_t rate_set_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  bool last_interval_was_off_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace planetrace
