// When a sampler ticks. Times are passed in, on any steady clock.
//
// Ticks at even intervals measure a job that repeats itself more exactly than random ones do,
// unless the two periods fit each other, and then they are as wrong as can be. So the interval is
// even, but is a few percent off the round number that a job's timer would have, and is drawn anew
// every two seconds: too long by some amount, and then too short by another.
//
// That does not do at the history's low rate. Its interval is about as long as many a step, and
// twenty ticks in a row could meet the same line. There each interval is drawn by itself, from half
// the mean to one and a half times it.
//
// Where ticks cost more CPU than the budget, the interval grows until they do not. Threads that
// wake only for moments have an allowance of their own, so that hundreds of pollers cannot take the
// samples from the one thread that works.
#pragma once

#include <cstdint>

namespace planetrace::stacks {

class TickSchedule {
 public:
  // The first tick is due at once. `now_ns` also seeds the intervals.
  explicit TickSchedule(int64_t now_ns);

  void SetRate(uint32_t hz, int64_t now_ns);

  int64_t due_ns() const { return due_ns_; }
  // The last time up to `now_ns` at which a tick was due, which is later if some were skipped.
  int64_t LastDueNs(int64_t now_ns) const { return now_ns - (now_ns - due_ns_) % IntervalNs(); }
  int64_t mean_interval_ns() const { return mean_interval_ns_; }
  // Whether the budget keeps the rate well below what was asked for.
  bool is_slowed() const { return mean_interval_ns_ > AskedIntervalNs() / 2 * 3; }

  // The CPU time that the next tick may spend on such quiet threads.
  int64_t quiet_allowance_ns() const { return quiet_allowance_ns_; }

  struct CpuUse {
    int64_t tick_ns = 0;
    int64_t quiet_ns = 0;  // The part of that which went to quiet threads.
    int64_t job_ns = 0;    // Since the tick before.
  };
  // For each tick as it ends, even one that came before it was due.
  void CountTick(int64_t now_ns, const CpuUse& use);

 private:
  static constexpr int64_t kMostQuietAllowanceNs = 5'000'000;

  int64_t AskedIntervalNs() const { return 1'000'000'000 / hz_; }
  int64_t IntervalNs() const {
    return static_cast<int64_t>(static_cast<double>(mean_interval_ns_) * (1 + offset_));
  }
  void FitToBudget(int64_t now_ns);
  double DrawUniform();  // From 0 to 1.
  int64_t DrawIntervalNs();
  void DrawOffset(int64_t now_ns);

  uint32_t hz_ = 100;
  int64_t mean_interval_ns_ = AskedIntervalNs();
  int64_t due_ns_;
  int64_t last_tick_ns_;
  int64_t quiet_allowance_ns_ = kMostQuietAllowanceNs;
  double budget_cores_ = 1;

  uint64_t random_;
  double offset_ = 0;  // Of the interval from its mean, as a share of that.
  int64_t offset_drawn_ns_ = 0;

  // Since the interval was last fitted to the budget.
  int64_t fitted_ns_;
  int64_t ticks_ = -1;  // The first tick meets every thread and function, so it does not count.
  int64_t cost_ns_ = 0;
  int64_t job_ns_ = 0;
};

}  // namespace planetrace::stacks
