#include "client/diagnose/mending.h"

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
