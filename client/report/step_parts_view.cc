// Splits a job's mean step into parts that add up. Start-up and cut steps are left out.
//
// A phase includes the time in which it waited for other ranks. That exposed communication is taken
// out of the phases in proportion to how much of the collectives' time fell into each:
//
//   recorded   | forward 40 ms |       backward 50 ms       | other 10 ms |
//   collectives                       |------ 36 ms --------|   | 4 ms |
//   shown      forward 40, backward 14, exposed communication 40, other 6
#include <array>
#include <optional>

#include "client/report/views.h"
#include "client/scan/gpu_time.h"
#include "client/scan/jobs.h"

namespace planetrace::report {
namespace {

enum StepPart {
  kInLoading,
  kInForward,
  kInBackward,
  kInOptimizer,
  kOutsidePhases,
  kCommunicating,
  kStepPartCount
};
using PartTimes = std::array<double, kStepPartCount>;  // In nanoseconds.

PartTimes PartTimesOf(const analysis::StepParts& parts, int64_t whole_ps) {
  return {ToNs(parts.loading_ps), ToNs(parts.forward_ps), ToNs(parts.backward_ps),
          ToNs(parts.optimizer_ps), ToNs(std::max<int64_t>(0, whole_ps - parts.phases_ps()))};
}

double SumOfParts(const PartTimes& times) {
  double sum = 0;
  for (const double ns : times) sum += ns;
  return sum;
}

// How many of its steps, from the first, are start-up.
size_t StartUpSteps(const ProcessProfile& process) {
  return process.first_step_is_start_up && !process.steps.empty() ? 1 : 0;
}

// It counts those too that never ended, or that the recording cuts.
int64_t PsInCollectives(const ProcessProfile& process, const Interval& time) {
  std::vector<Interval> all(process.collectives.begin(), process.collectives.end());
  all.insert(all.end(), process.open.begin(), process.open.end());
  for (const analysis::CollectiveSeries& series : process.series) all.push_back(series.last);
  std::ranges::sort(all, {}, &Interval::start_ps);
  int64_t ps = 0;
  int64_t counted_until_ps = time.start_ps;  // Collectives may overlap.
  for (const Interval& collective : all) {
    const int64_t end_ps = std::min(collective.end_ps, time.end_ps);
    const int64_t start_ps = std::max(collective.start_ps, counted_until_ps);
    if (end_ps <= start_ps) continue;
    ps += end_ps - start_ps;
    counted_until_ps = end_ps;
  }
  return ps;
}

// The time that SplitGpuTime is about.
Interval GpuSpanOf(const Profile& profile, const ProcessProfile& process) {
  const TimeUse& use = process.in_training;
  if (use.gpu_wall_ps() <= 0) return process.is_imported ? process.seen : profile.window;
  return use.wall_ps > process.training.ps() ? process.seen : process.training;
}

// A GPU's communication is exposed while it computes nothing, whatever the host does.
std::optional<double> ExposedShareOnGpu(const Profile& profile, const ProcessProfile& process) {
  const GpuSplit gpu = SplitGpuTime(profile, {&process, 1});
  if (gpu.gpus == 0 || gpu.communication_ns <= 0) return std::nullopt;
  double exposed_ns = gpu.communication_ns;
  double total_ns = gpu.total_ns();
  if (process.steps.empty()) return exposed_ns / total_ns;
  // That takes in the cut steps at both ends. In a long one, as in a hang, the GPU only waits.
  const double step_ns = process.step_times.mean_ns();
  const Interval span = GpuSpanOf(profile, process);
  const Interval ends[] = {
      {span.start_ps, process.steps.front().start_ps},
      {process.has_more_steps ? span.end_ps : process.steps.back().end_ps, span.end_ps}};
  for (Interval cut : ends) {
    cut.start_ps = std::max(cut.start_ps, process.history_until_ps);
    if (ToNs(cut.end_ps - cut.start_ps) <= step_ns) continue;
    exposed_ns -= ToNs(PsInCollectives(process, cut));
    total_ns -= ToNs(cut.ps());
    if (total_ns < step_ns / 2) return std::nullopt;
  }
  if (exposed_ns > total_ns) return std::nullopt;  // A wait in a cut step is not in the lists.
  return std::max(exposed_ns, 0.0) / total_ns;
}

// The share of the steps in which the process only waited for communication.
double ExposedShare(const Profile& profile, const ProcessProfile& process) {
  if (const std::optional<double> share = ExposedShareOnGpu(profile, process)) return *share;
  SumPs exposed_ps = 0;
  SumPs steps_ps = 0;
  for (const Step& step : std::span(process.steps).subspan(StartUpSteps(process))) {
    exposed_ps += step.collective_ps;
    steps_ps += step.ps();
  }
  return steps_ps > 0 ? ToNs(exposed_ps) / ToNs(steps_ps) : 0;
}

// Moves up to `share` to communication, from each part by its weight. Returns what is left to move.
double MoveToCommunication(double share, PartTimes weights, PartTimes& shares) {
  weights[kCommunicating] = 0;
  const double sum = SumOfParts(weights);
  double left = share;
  for (size_t part = 0; part < kCommunicating && sum > 0; ++part) {
    const double moved = std::min(shares[part], share * weights[part] / sum);
    shares[part] -= moved;
    shares[kCommunicating] += moved;
    left -= moved;
  }
  return std::max(left, 0.0);
}

// They add up to 1.
PartTimes PartSharesOf(const Profile& profile, const ProcessProfile& process) {
  PartTimes shares{};
  for (size_t i = StartUpSteps(process); i < process.steps_with_parts; ++i) {
    const Step& step = process.steps[i];
    const PartTimes times = PartTimesOf(step.parts, step.ps());
    for (size_t part = 0; part < kStepPartCount; ++part) shares[part] += times[part];
  }
  // The sum can be more than the steps took, if the host runs ahead of its GPU.
  if (const double sum = SumOfParts(shares); sum > 0) {
    for (double& share : shares) share /= sum;
  } else {
    const TimeUse& use = process.in_training;
    if (use.wall_ps > 0)
      shares[kInLoading] = std::min(1.0, ToNs(use.loader_ps) / ToNs(use.wall_ps));
    shares[kOutsidePhases] = 1 - shares[kInLoading];
  }
  PartTimes weights = PartTimesOf(process.phases_in_collectives, process.ps_in_collectives);
  if (SumOfParts(weights) == 0) weights[kOutsidePhases] = 1;
  const double left = MoveToCommunication(ExposedShare(profile, process), weights, shares);
  MoveToCommunication(left, shares, shares);
  return shares;
}

}  // namespace

bool AnyUsesGpu(const Profile& profile) {
  return std::ranges::any_of(profile.processes, [](const ProcessProfile& process) {
    return process.shows_gpu || !process.gpus.empty();
  });
}

Table StepPartsTable(const Profile& profile) {
  constexpr std::pair<const char*, StepPart> kRows[] = {{"loading", kInLoading},
                                                        {"forward", kInForward},
                                                        {"backward", kInBackward},
                                                        {"optimizer", kInOptimizer},
                                                        {"exposed communication", kCommunicating},
                                                        {"other", kOutsidePhases}};
  Table table{.key = "step_parts",
              .title = "Where a step goes",
              .why_empty = "No whole step was recorded."};
  if (AnyUsesGpu(profile)) table.title += kPhasesBesideGpu;
  table.columns = {{"job", Unit::kText, Column::kDetail},
                   {"part"},
                   {"time", Unit::kTime, Column::kCompared},
                   {"share", Unit::kShare, Column::kCompared}};
  for (const Job& job : profile.jobs) {
    PartTimes totals{};
    double steps = 0;
    bool has_phases = false;
    for (const int i : MembersOrAll(job)) {
      const ProcessProfile& process = profile.processes[i];
      if (process.step_times.count() == 0) continue;
      const PartTimes shares = PartSharesOf(profile, process);
      const size_t start_up = StartUpSteps(process);
      const double steady_ns =
          process.step_times.total_ns() - (start_up > 0 ? ToNs(process.steps[0].ps()) : 0);
      for (size_t part = 0; part < kStepPartCount; ++part) totals[part] += shares[part] * steady_ns;
      has_phases |= shares[kInForward] + shares[kInBackward] + shares[kInOptimizer] > 0;
      steps += static_cast<double>(process.step_times.count()) - static_cast<double>(start_up);
    }
    const double total_ns = SumOfParts(totals);
    if (total_ns == 0) continue;
    if (!table.rows.empty()) table.columns[0].use = Column::kPlain;
    for (const auto& [name, part] : kRows) {
      // A 0 would say that the job has no such phase, though it was only not recorded.
      if (!has_phases && part < kOutsidePhases && totals[part] == 0) continue;
      table.AddRow(job.label + name,
                   {job.name, name, totals[part] / steps, totals[part] / total_ns});
    }
  }
  return table;
}

}  // namespace planetrace::report
