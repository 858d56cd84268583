// What the shares in a report are shares of.
//
// Training time runs from the start of a process's first step to the end of its last, or of the GPU
// work that its steps launched. It takes in the time between steps, where batches are often loaded,
// but not the time between two windows of a profiler, when nothing was recorded.
//
//   start-up | step | load | step |   not recorded   | step | step | GPU work | shutdown
//            |<------------------>|                  |<---------------------->|
#pragma once

#include "client/scan/profile.h"

namespace planetrace::report {

// Measures it in one pass, from running totals that it reads at each boundary. All calls come in
// the order of their events' starts.
class TrainingTime {
 public:
  explicit TrainingTime(ProcessProfile& process) : process_(process) {}

  // Call it before work that starts at `now_ps` is added to the process's GPUs.
  void Advance(int64_t now_ps) {
    if (now_ps >= due_ps_) Settle();
  }

  // With `follows_pause`, nothing was recorded between the step before and this one.
  void AddStep(const Interval& step, bool follows_pause);
  void AddLoaderCall(const Interval& call);
  // For GPU work that a step launched.
  void ExtendTo(int64_t end_ps) {
    if (end_ps > span_.end_ps) span_.end_ps = due_ps_ = end_ps;
  }

  // Sets ProcessProfile::training and in_training. The process's steps must be final.
  void Finish();

 private:
  TimeUse TotalsAt(int64_t time_ps) const;
  void Settle();

  ProcessProfile& process_;
  IntervalUnion loading_;
  int64_t loader_calls_ = 0;
  bool has_begun_ = false;
  Interval span_;
  int64_t due_ps_ = INT64_MAX;  // When `at_end_` must be read.
  TimeUse at_start_;            // Moved on by whatever happened in pauses.
  TimeUse at_end_;
  int64_t first_step_end_ps_ = 0;
  int64_t second_step_start_ps_ = INT64_MAX;
  TimeUse in_first_step_;
};

}  // namespace planetrace::report
