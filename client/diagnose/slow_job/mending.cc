#include "client/diagnose/slow_job/mending.h"

#include "absl/strings/str_cat.h"
#include "client/replay/replay.h"
#include "client/replay/what_if.h"

namespace planetrace::report {

Mending::Mending(const Profile& profile, const Job& job, const JobGraph& graph)
    : profile_(profile), job_(job), graph_(graph), unmended_(graph.measured) {
  TakeOutWork(
      graph, [&](const RankStep& step) { return OwnCostNs(step); }, unmended_);
  times_ = unmended_;
  std::vector<double> lengths_ns;
  for (const Lane& lane : graph.lanes) {
    for (const RankStep& step : lane.steps) lengths_ns.push_back(ToNs(step.ps()));
  }
  usual_step_ns_ = Median(std::move(lengths_ns));
}

Mending::Trial Mending::Try(absl::FunctionRef<void(Times&)> mend, int from) const {
  Trial trial{times_};
  mend(trial.times);
  Times alone = unmended_;
  for (const auto part : {&Times::work_ns, &Times::transfer_ns}) {
    for (size_t i = 0; i < (alone.*part).size(); ++i) {
      double& ns = (alone.*part)[i];
      ns = std::max(0.0, ns + (trial.times.*part)[i] - (times_.*part)[i]);
    }
  }
  const auto ratio = [&](const Times& before, const Times& after) {
    const double after_ns = ReplayStepNs(graph_, after, from);
    return after_ns > 0 ? std::max(1.0, ReplayStepNs(graph_, before, from) / after_ns) : 1;
  };
  trial.gain = ratio(times_, trial.times);
  trial.speedup = ratio(unmended_, alone);
  return trial;
}

double Mending::OwnCostNs(const RankStep& step) const {
  const OwnCost& cost = profile_.processes[graph_.lanes[step.lane].process].own_cost;
  return step.step != kNone && step.step < std::ssize(cost.step_ps) ? ToNs(cost.step_ps[step.step])
                                                                    : 0;
}

analysis::StepParts Mending::PartsOf(const RankStep& step) const {
  if (step.step == kNone) return {};
  return profile_.processes[graph_.lanes[step.lane].process].steps[step.step].parts;
}

double Mending::ExposedNs(const RankStep& step, int64_t pause_ps) const {
  const ProcessProfile& process = profile_.processes[graph_.lanes[step.lane].process];
  if (pause_ps == 0 || process.gpus.empty() || step.start_ps < process.history_until_ps)
    return ToNs(pause_ps);
  int64_t longest_ps = 0;
  for (const GpuUse& gpu : process.gpus) {
    if (!gpu.is_counted) continue;
    const std::vector<Interval>& gaps = gpu.overlaps.gaps();
    int64_t idle_ps = 0;
    for (auto gap = std::ranges::upper_bound(gaps, step.start_ps, {}, &Interval::end_ps);
         gap != gaps.end() && gap->start_ps < step.end_ps; ++gap) {
      idle_ps += gap->OverlapPs(step.start_ps, step.end_ps);
    }
    longest_ps = std::max(longest_ps, idle_ps);
  }
  return ToNs(std::min(pause_ps, longest_ps));
}

std::vector<int> Mending::ProcessesOf(std::span<const int> lanes) const {
  std::vector<int> processes;
  processes.reserve(lanes.size());
  for (const int lane : lanes) processes.push_back(graph_.lanes[lane].process);
  return processes;
}

Finding Mending::FindingOnJob(const char* kind, const std::string& what) const {
  return {.kind = kind,
          .summary = job_.label.empty() ? what : absl::StrCat(what, " in ", job_.label),
          .job = job_.name};
}

void SetSpeedup(double speedup, Finding& finding) {
  finding.speedup = speedup;
  finding.cost = 1 - 1 / speedup;
}

}  // namespace planetrace::report
