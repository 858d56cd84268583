// From the CPU time that the tracers took to the stretch of the steps.
#include "client/scan/own_cost_stretch.h"

#include <cmath>
#include <map>
#include <numeric>

#include "client/scan/own_cost_note.h"
#include "client/scan/own_cost_samples.h"
#include "proto/scan/own_cost.h"

namespace planetrace::report {
namespace {

// While any hook is set, CPython 3.11 runs each instruction in its general form, and checks it for
// tracing. This much of the time in its interpreter goes to that. Other versions lose little.
constexpr double kBytecodeLoss = 0.35;
// The job's own work is never nothing.
constexpr double kMaxOwnShare = 0.9;
constexpr double kLeastOwnShare = 0.002;
// The steps before the tracers began are compared with those after, if there are enough of both.
constexpr size_t kMaxStepsBefore = 64;
constexpr double kMaxCorrection = 3;

using Steps = std::span<const Step>;  // From StepsWithGaps.

double SumOfPs(std::span<const int64_t> times) {
  return std::accumulate(times.begin(), times.end(), 0.0,
                         [](double sum, int64_t ps) { return sum + static_cast<double>(ps); });
}

double ShareOfTraced(const OwnCost& cost, int64_t ps) {
  return static_cast<double>(ps) / static_cast<double>(std::max<int64_t>(cost.traced.ps(), 1));
}

int64_t ScaledPs(int64_t ps, double factor) {
  return std::llround(std::min(static_cast<double>(ps) * factor, 0x1p62));
}

// The meter also counts what comes before the selected time. The cost is taken to be even.
void ClipToWindow(const Interval& window, OwnCost& cost) {
  const int64_t selected_ps = window.OverlapPs(cost.traced.start_ps, cost.traced.end_ps);
  const double part = ShareOfTraced(cost, selected_ps);
  cost.traced.start_ps = std::max(cost.traced.start_ps, window.start_ps);
  cost.traced.end_ps = cost.traced.start_ps + selected_ps;
  cost.driver_ps = ScaledPs(cost.driver_ps, part);
  cost.background_ps = ScaledPs(cost.background_ps, part);
}

// Adds to each step that share of its traced time.
void AddShareOfSteps(double share, Steps steps, OwnCost& cost) {
  for (size_t i = 0; i < cost.step_ps.size(); ++i) {
    const Step& step = steps[i];
    cost.step_ps[i] += ScaledPs(cost.traced.OverlapPs(step.start_ps, step.end_ps), share);
  }
}

// Adds the waits for a core that the tracers' CPU time brought with it, and slower bytecode.
void AddWhatSamplesShow(const DriverStates& states, Steps steps, OwnCost& cost) {
  const double factor = std::min(
      states.time_per_cpu_time, kMaxOwnShare / std::max(ShareOfTraced(cost, cost.driver_ps), 1e-9));
  for (int64_t& ps : cost.step_ps) ps = ScaledPs(ps, factor);
  cost.loading_ps = ScaledPs(cost.loading_ps, factor);
  cost.driver_ps = ScaledPs(cost.driver_ps, factor);
  cost.background_ps = ScaledPs(cost.background_ps, states.time_per_cpu_time);

  cost.slows_bytecode = cost.has_calls && states.runs_python_3_11;
  if (!cost.slows_bytecode) return;
  const double share =
      kBytecodeLoss * std::max(0.0, states.in_interpreter - ShareOfTraced(cost, cost.driver_ps));
  cost.driver_ps += ScaledPs(cost.traced.ps(), share);
  AddShareOfSteps(share, steps, cost);
}

// The share of a rank's workers' time that is ours. Each counts by its cost, since the idle workers
// of another loader do not make up for the busy ones. They also idle while the rank does not train.
double ShareOfWorkers(std::span<const OwnCost* const> workers, const ProcessProfile& rank) {
  const int64_t training_ps = rank.in_training.wall_ps - rank.in_training.history_ps;
  double weighted = 0;
  double weights = 0;
  for (const OwnCost* worker : workers) {
    const auto own_ps = static_cast<double>(worker->driver_ps);
    const int64_t busy_ps =
        std::min(worker->traced.ps(), training_ps > 0 ? training_ps : INT64_MAX);
    weighted += own_ps * std::min(own_ps / static_cast<double>(busy_ps), kMaxOwnShare);
    weights += own_ps;
  }
  return weights > 0 ? weighted / weights : 0;
}

// Whoever makes the batches would be faster by `share` of the time without us, so that much of the
// wait for them is ours. Several workers deliver in bursts, so this goes by sums and not by steps.
// Returns the share of the time that it has added.
double AddWaitsForBatches(double share, Steps steps, ProcessProfile& process) {
  OwnCost& cost = process.own_cost;
  double steps_ps = 0;
  double loading_ps = 0;
  for (const Step& step : steps) {
    if (step.start_ps < process.history_until_ps) continue;
    steps_ps += static_cast<double>(step.ps());
    loading_ps += static_cast<double>(step.parts.loading_ps);
  }
  const double ours_ps =
      std::min(loading_ps - static_cast<double>(cost.loading_ps), share * steps_ps);
  if (ours_ps <= 0) return 0;
  for (size_t i = 0; i < cost.step_ps.size(); ++i) {
    const Step& step = steps[i];
    if (step.start_ps < process.history_until_ps) continue;
    cost.step_ps[i] += ScaledPs(step.parts.loading_ps, ours_ps / loading_ps);
  }
  cost.loading_ps += std::llround(ours_ps);
  return ours_ps / steps_ps;
}

// Other threads' calls hold up a step while it waits for their batches, or for the GIL.
void AddWaitsForOthers(double workers_share, const DriverStates& states, Steps steps,
                       ProcessProfile& process) {
  const double threads_share = ShareOfTraced(process.own_cost, process.own_cost.background_ps);
  const double in_loading =
      AddWaitsForBatches(std::max(workers_share, threads_share), steps, process);
  const double rest =
      std::max(0.0, threads_share - (workers_share > threads_share ? 0 : in_loading));
  AddShareOfSteps(states.is_sampled ? std::min(rest, states.waiting_for_gil) : rest, steps,
                  process.own_cost);
}

void ScaleSteps(double factor, OwnCost& cost) {
  for (int64_t& ps : cost.step_ps) ps = ScaledPs(ps, factor);
  cost.loading_ps = ScaledPs(cost.loading_ps, factor);
}

double StepsPs(Steps steps) {
  return std::accumulate(steps.begin(), steps.end(), 0.0, [](double sum, const Step& step) {
    return sum + static_cast<double>(step.ps());
  });
}

// What the host loses while its GPU computes costs the step nothing.
void LimitToGpuIdleTime(ProcessProfile& process) {
  const TimeUse& use = process.in_training;
  if (use.gpus.empty() || use.gpu_wall_ps() <= 0) return;
  int64_t compute_ps = 0;
  for (const GpuTimes& gpu : use.gpus) compute_ps = std::max(compute_ps, gpu.compute_ps);
  const auto idle_ps = static_cast<double>(std::max<int64_t>(use.gpu_wall_ps() - compute_ps, 0));
  const double own_ps = SumOfPs(process.own_cost.step_ps);
  if (own_ps > idle_ps) ScaleSteps(idle_ps / own_ps, process.own_cost);
}

struct MeanWork {
  double ps = 0;
  double variance = 0;  // Of that mean.
};

MeanWork MeanWorkOf(Steps steps) {
  const auto count = static_cast<double>(steps.size());
  MeanWork mean;
  for (const Step& step : steps) mean.ps += static_cast<double>(step.work_ps()) / count;
  for (const Step& step : steps) {
    mean.variance +=
        std::pow(static_cast<double>(step.work_ps()) - mean.ps, 2) / count / (count - 1);
  }
  return mean;
}

// Steps from the history show the true stretch, to within their noise. The estimate moves until it
// is within two standard errors of that. It grows only so far, since a fault may have begun too.
void CorrectByHistory(Steps steps, ProcessProfile& process) {
  const auto first_traced = std::partition_point(steps.begin(), steps.end(), [&](const Step& step) {
    return step.start_ps < process.history_until_ps;
  });
  const Steps after(first_traced, steps.end());
  // The tracers begin in the step before, and the very first one may be the job's start-up.
  if (std::min<int64_t>(first_traced - steps.begin() - 2, std::ssize(after)) < kEnoughSteps) return;
  const Steps before(steps.begin() + 1, first_traced - 1);
  const MeanWork untraced = MeanWorkOf(before.last(std::min(before.size(), kMaxStepsBefore)));
  const MeanWork traced = MeanWorkOf(after);
  const double estimate_ps = SumOfPs(std::span(process.own_cost.step_ps).last(after.size())) /
                             static_cast<double>(after.size());
  if (estimate_ps <= 0) return;
  const double stretch_ps = traced.ps - untraced.ps;
  const double error_ps = 2 * std::sqrt(untraced.variance + traced.variance);
  const double best_ps = std::clamp(estimate_ps, stretch_ps - error_ps, stretch_ps + error_ps);
  ScaleSteps(std::clamp(best_ps / estimate_ps, 0.0, kMaxCorrection), process.own_cost);
}

void LimitToSteps(Steps steps, OwnCost& cost) {
  for (size_t i = 0; i < steps.size(); ++i) {
    const int64_t work_ps = std::max<int64_t>(steps[i].work_ps(), 0);
    cost.step_ps[i] = std::clamp<int64_t>(cost.step_ps[i], 0, ScaledPs(work_ps, kMaxOwnShare));
  }
  const double own_ps = SumOfPs(cost.step_ps);
  cost.loading_ps = std::llround(std::min(static_cast<double>(cost.loading_ps), own_ps));
  if (own_ps > kLeastOwnShare * StepsPs(steps)) return;
  cost.step_ps = {};
  cost.loading_ps = 0;
}

// Our share of the loading in whole steps is taken to hold for the rest of the traced training.
void ExtendLoadingToTraining(Steps steps, ProcessProfile& process) {
  int64_t in_training_ps = process.in_training.loader_ps;
  double in_steps_ps = 0;
  for (const Step& step : steps) {
    if (step.start_ps < process.history_until_ps) {
      in_training_ps = std::max<int64_t>(0, in_training_ps - step.parts.loading_ps);
    } else {
      in_steps_ps += static_cast<double>(step.parts.loading_ps);
    }
  }
  const double share =
      static_cast<double>(process.own_cost.loading_ps) / std::max(in_steps_ps, 1.0);
  process.own_cost.loading_ps = ScaledPs(in_training_ps, std::min(share, 1.0));
}

void SettleJobsCost(const Job& job, const std::vector<DriverStates>& states, Profile& profile) {
  std::map<std::pair<int, int>, std::vector<const OwnCost*>> workers;  // By host and rank.
  for (const int i : job.processes) {
    ProcessProfile& process = profile.processes[i];
    ClipToWindow(profile.window, process.own_cost);
    AddWhatSamplesShow(states[i], StepsWithGaps(process), process.own_cost);
    // A job without ranks has no workers by name. Its loader's are the processes without steps.
    const bool is_worker =
        process.role == kWorkerRole || (process.steps.empty() && process.role != kLauncherRole);
    if (is_worker && process.own_cost.driver_ps > 0) {
      workers[{process.host, process.rank}].push_back(&process.own_cost);
    }
  }
  for (const int i : job.processes) {
    ProcessProfile& process = profile.processes[i];
    if (process.own_cost.step_ps.empty()) continue;
    const std::vector<Step> steps = StepsWithGaps(process);
    const double workers_share =
        process.role == kWorkerRole
            ? 0
            : ShareOfWorkers(workers[{process.host, process.rank}], process);
    AddWaitsForOthers(workers_share, states[i], steps, process);
    LimitToGpuIdleTime(process);
    CorrectByHistory(steps, process);
    LimitToSteps(steps, process.own_cost);
    ExtendLoadingToTraining(steps, process);
  }
}

}  // namespace

void SettleOwnCost(Profile& profile) {
  if (std::any_of(profile.processes.begin(), profile.processes.end(),
                  [](const ProcessProfile& process) { return process.own_cost.traced.ps() > 0; })) {
    const std::vector<DriverStates> states = ReadDriverStates(profile);
    for (const Job& job : profile.jobs) SettleJobsCost(job, states, profile);
  }
  NoteOwnCost(profile);
}

}  // namespace planetrace::report
