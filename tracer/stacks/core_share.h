// Tells running from waiting for a core, for the samples that find a thread runnable.
//
// One look cannot always tell. A thread that shares a core with the sampler is never running while
// the sampler is, and another process's threads show no difference at all. But the kernel adds up
// how long each thread has done either. So this keeps count of how much of those two times no
// sample has stood for yet, and gives a doubtful sample to the state that is owed more.
//
// A thread that has a core to itself is owed no waiting, and always reads as running. One that gets
// a third of a core reads as waiting in two samples of three.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "tracer/abi/stack_records.h"
#include "tracer/stacks/thread_files.h"

namespace planetrace::stacks {

class CoreShare {
 public:
  // Takes the kernel's latest totals, and returns how long the thread has waited since the last
  // ones. That leaves out `sampler_ns`, for which the sampler itself may have kept it waiting.
  int64_t Update(const SchedulerTotals& totals, int64_t sampler_ns) {
    const SchedulerTotals before = totals_.value_or(totals);
    totals_ = totals;
    const int64_t waited_ns = std::max<int64_t>(0, totals.wait_ns - before.wait_ns - sampler_ns);
    owed_running_ns_ += totals.run_ns - before.run_ns;
    owed_waiting_ns_ += waited_ns;
    return waited_ns;
  }

  // For a sample that stands for `span_ns`. `seen` is the state, if the look left no doubt.
  abi::Activity Choose(std::optional<abi::Activity> seen, int64_t span_ns) {
    const bool is_owed_waiting = owed_waiting_ns_ > std::max(owed_running_ns_, span_ns / 2);
    const abi::Activity activity =
        seen.value_or(is_owed_waiting ? abi::Activity::kWaitingForCore : abi::Activity::kRunning);
    (activity == abi::Activity::kRunning ? owed_running_ns_ : owed_waiting_ns_) -= span_ns;
    // Bounding the debts keeps contention that has ended from showing in later samples for long.
    const int64_t most_ns = kMostSamplesOwed * std::max(span_ns, kLeastSpanNs);
    owed_running_ns_ = std::clamp(owed_running_ns_, -most_ns, most_ns);
    owed_waiting_ns_ = std::clamp(owed_waiting_ns_, -most_ns, most_ns);
    return activity;
  }

 private:
  static constexpr int64_t kMostSamplesOwed = 8;
  static constexpr int64_t kLeastSpanNs = 10'000'000;

  std::optional<SchedulerTotals> totals_;
  int64_t owed_running_ns_ = 0;
  int64_t owed_waiting_ns_ = 0;
};

}  // namespace planetrace::stacks
