#include "proto/scan/training_time.h"

namespace planetrace::report {
namespace {

TimeUse operator-(const TimeUse& a, const TimeUse& b) {
  TimeUse rest{.wall_ps = a.wall_ps - b.wall_ps,
               .history_ps = a.history_ps - b.history_ps,
               .loader_ps = a.loader_ps - b.loader_ps,
               .loader_calls = a.loader_calls - b.loader_calls};
  for (size_t i = 0; i < std::max(a.gpus.size(), b.gpus.size()); ++i) {
    const GpuTimes all = a.OfGpu(i);
    const GpuTimes part = b.OfGpu(i);
    rest.gpus.push_back({all.compute_ps - part.compute_ps,
                         all.compute_or_communication_ps - part.compute_or_communication_ps,
                         all.busy_ps - part.busy_ps});
  }
  return rest;
}

}  // namespace

TimeUse TrainingTime::TotalsAt(int64_t time_ps) const {
  TimeUse totals{.wall_ps = time_ps,
                 .history_ps = std::min(time_ps, process_.history_until_ps),
                 .loader_ps = loading_.PsBefore(time_ps),
                 .loader_calls = loader_calls_};
  for (const GpuUse& gpu : process_.gpus) {
    totals.gpus.push_back({gpu.compute.PsBefore(time_ps),
                           gpu.compute_or_communication.PsBefore(time_ps),
                           gpu.busy.PsBefore(time_ps)});
  }
  return totals;
}

void TrainingTime::Settle() {
  at_end_ = TotalsAt(span_.end_ps);
  due_ps_ = INT64_MAX;
}

// Whether nothing was recorded between the step before and this one.
bool TrainingTime::FollowsPause(const analysis::StepMarker& step) const {
  if (follows_shutdown_) return true;  // A later step can only be in another window of a profiler.
  // Within one window of PyTorch's profiler, each step begins as the one before it ends.
  constexpr int64_t kMinPausePs = 1'000'000'000;
  const bool is_next = step.number > latest_number_ && step.number - 1 == latest_number_;
  return step.is_profiler_step && (!is_next || step.start_ps - steps_end_ps_ >= kMinPausePs);
}

void TrainingTime::AddStep(const analysis::StepMarker& step, const Interval& selected) {
  if (!step.is_shutdown) {
    Cover(selected, FollowsPause(step));
    steps_end_ps_ = std::max(steps_end_ps_, step.end_ps);
    latest_number_ = step.number;
  }
  follows_shutdown_ = step.is_shutdown;
}

void TrainingTime::Cover(const Interval& step, bool follows_pause) {
  Advance(step.start_ps);
  if (!has_begun_) {
    has_begun_ = true;
    span_ = {step.start_ps, step.start_ps};
    at_start_ = at_end_ = TotalsAt(step.start_ps);
    first_step_end_ps_ = step.end_ps;
  } else if (follows_pause && step.start_ps > span_.end_ps) {
    const TimeUse so_far = at_end_ - at_start_;
    at_end_ = TotalsAt(step.start_ps);
    at_start_ = at_end_ - so_far;
    span_.end_ps = step.start_ps;
  }
  if (step.start_ps < first_step_end_ps_) {
    first_step_end_ps_ = std::min(first_step_end_ps_, step.end_ps);  // Inner steps win over outer.
  } else if (second_step_start_ps_ == INT64_MAX) {
    second_step_start_ps_ = step.start_ps;
    in_first_step_ = TotalsAt(step.start_ps) - at_start_;
  }
  ExtendTo(step.end_ps);
}

void TrainingTime::AddLoaderCall(const Interval& call) {
  Advance(call.start_ps);
  loading_.Add(call.start_ps, call.end_ps);
  // With --torch, one call shows both as an operator and as a phase.
  if (call.start_ps >= loading_until_ps_) ++loader_calls_;
  loading_until_ps_ = std::max(loading_until_ps_, call.end_ps);
}

void TrainingTime::Finish() {
  if (process_.step_times.count() == 0) return;
  if (!has_begun_) {
    // Steps that come from what repeats are known only now, so the totals are those of all events.
    // That will do only if the steps fill the recording, with no start-up or shutdown beside them.
    if (process_.steps.empty()) return;
    const Interval stepping{process_.steps.front().start_ps, process_.steps.back().end_ps};
    if (stepping.ps() < process_.seen.ps() / 4 * 3) return;
    process_.training = stepping;
    process_.in_training = TotalsAt(process_.seen.end_ps);
    process_.in_training.wall_ps = process_.seen.ps();
    process_.in_training.history_ps = process_.seen.OverlapPs(0, process_.history_until_ps);
    return;
  }
  if (due_ps_ != INT64_MAX) Settle();
  process_.training = span_;
  process_.in_training = at_end_ - at_start_;
  if (process_.first_step_is_start_up && second_step_start_ps_ != INT64_MAX) {
    process_.training.start_ps = second_step_start_ps_;
    process_.in_training = process_.in_training - in_first_step_;
  }
}

}  // namespace planetrace::report
