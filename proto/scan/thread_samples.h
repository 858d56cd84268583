#pragma once

#include <optional>

#include "proto/scan/sampled_stacks.h"

namespace planetrace::report {

// Adds up the samples of one thread, and works out which of their time its timed calls cover too.
// Rows and calls must come in the order of their starts.
class ThreadSamples {
 public:
  // Samples in a row that found the thread in the same functions.
  struct Stay : Interval {
    StackId stack = kNoStack;  // Of the last of them.
    bool is_on_one_line = true;
    bool is_ever_blocked = false;
  };

  // A stay counts as long from `long_ps` on.
  void AddRow(const SampledStacks& stacks, const StackAndState& key, Interval time, double samples,
              int64_t long_ps);
  // For a call that no other call of the thread is around.
  void AddTimedCall(const Interval& call) {
    if (row_)
      row_->timed_ps += row_->time.OverlapPs(std::max(call.start_ps, timed_.end_ps), call.end_ps);
    if (call.end_ps > timed_.end_ps) timed_ = call;
  }
  // Starts SampledTime::compared_ns over.
  void CompareFrom(int64_t now_ps);
  // Call it once, before the results are read. With `has_history`, some samples are from a time in
  // which no call was timed.
  void Finish(bool has_history);

  StackTimes& times() { return times_; }
  const Stay& last_stay() const { return stay_; }
  const Stay& last_long_stay() const { return last_long_stay_; }

 private:
  // The latest row, which calls that begin later may still overlap.
  struct OpenRow {
    StackAndState key;
    Interval time;
    double samples = 0;
    int64_t timed_ps = 0;
  };

  void CloseRow();

  StackTimes times_;
  std::optional<OpenRow> row_;
  Interval timed_;  // The latest timed call.
  int64_t compared_from_ps_ = 0;
  Stay stay_;
  Stay last_long_stay_;
};

}  // namespace planetrace::report
