// Measures training time, which a report's percentages refer to.
//
// It runs from the start of a process's first step to the end of its last, or of the GPU work that
// its steps launched. It includes the time between steps, where batches are often loaded, but not
// the time between two windows of a profiler, when nothing was recorded.
//
//   start-up | step | load | step |   not recorded   | step | step | GPU work | shutdown
//            |<------------------>|                  |<---------------------->|
#pragma once

#include "proto/analysis/step_finder.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

// It keeps running totals of the time spent loading and on each GPU, and reads them where training
// begins, pauses and ends. So all calls must come in the order of their events' starts.
class TrainingTime {
 public:
  explicit TrainingTime(ProcessProfile& process) : process_(process) {}

  // Call it before work that starts at `now_ps` is added to the process's GPUs.
  void Advance(int64_t now_ps) {
    if (now_ps >= due_ps_) Settle();
  }

  // `selected` is the part of the step that the report covers.
  void AddStep(const analysis::StepMarker& step, const Interval& selected);
  void AddLoaderCall(const Interval& call);
  // For GPU work that a step launched.
  void ExtendTo(int64_t end_ps) {
    if (end_ps > span_.end_ps) span_.end_ps = due_ps_ = end_ps;
  }

  bool IsInStep(int64_t now_ps) const { return now_ps < steps_end_ps_; }
  bool IsLatestStep(int64_t number) const { return steps_end_ps_ > 0 && number == latest_number_; }

  // Sets ProcessProfile::training and in_training. The process's steps must be final.
  void Finish();

 private:
  TimeUse TotalsAt(int64_t time_ps) const;
  void Settle();
  bool FollowsPause(const analysis::StepMarker& step) const;
  void Cover(const Interval& step, bool follows_pause);

  ProcessProfile& process_;
  IntervalUnion loading_;
  int64_t loader_calls_ = 0;
  int64_t loading_until_ps_ = INT64_MIN;
  bool has_begun_ = false;
  Interval span_;
  int64_t steps_end_ps_ = 0;
  int64_t latest_number_ = 0;
  bool follows_shutdown_ = false;
  // The totals at the end of `span_` can be read only once all work before it has been added. This
  // is that time, or INT64_MAX while `at_end_` is up to date.
  int64_t due_ps_ = INT64_MAX;
  TimeUse at_start_;  // Whatever happens in a pause is added to it, and so is not counted.
  TimeUse at_end_;
  int64_t first_step_end_ps_ = 0;
  int64_t second_step_start_ps_ = INT64_MAX;
  TimeUse in_first_step_;
};

}  // namespace planetrace::report
