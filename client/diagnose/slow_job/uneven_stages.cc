#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/diagnose/explain/explain.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/slow_job/slow_job.h"
#include "client/replay/what_if.h"

namespace planetrace::report {
namespace {

// A stage is heavy if it works this much longer than the median of the others.
constexpr double kMinTimesOthers = 1.1;

// The median over its ranks of their mean work in a step.
double WorkOfRole(const Mending& mending, const Role& role) {
  std::vector<double> lanes_ns;
  lanes_ns.reserve(role.lanes.size());
  for (const int index : role.lanes) {
    const Lane& lane = mending.graph().lanes[index];
    double sum_ns = 0;
    for (const RankStep& step : lane.steps) sum_ns += mending.times().TotalOf(step);
    lanes_ns.push_back(sum_ns / static_cast<double>(lane.steps.size()));
  }
  return Median(std::move(lanes_ns));
}

}  // namespace

void FindUnevenStages(Mending& mending, std::vector<Finding>& findings) {
  const JobGraph& graph = mending.graph();
  if (graph.roles.size() < 2) return;
  std::vector<double> work_ns;
  work_ns.reserve(graph.roles.size());
  double mean_ns = 0;
  for (const Role& role : graph.roles) {
    mean_ns +=
        work_ns.emplace_back(WorkOfRole(mending, role)) / static_cast<double>(graph.roles.size());
  }
  const auto heaviest = std::ranges::max_element(work_ns) - work_ns.begin();
  std::vector<double> others = work_ns;
  others.erase(others.begin() + heaviest);
  const double others_ns = Median(std::move(others));
  if (std::ranges::min(work_ns) <= 0 || work_ns[heaviest] < kMinTimesOthers * others_ns) return;

  // Layers can be moved but not dropped, so the stages keep their sum.
  std::vector<double> factors = work_ns;
  for (double& factor : factors) factor = mean_ns / factor;
  Mending::Trial trial = mending.Try([&](Times& times) { ScaleRoles(graph, factors, times); });
  std::ranges::fill(factors, 1);
  factors[heaviest] = others_ns / work_ns[heaviest];
  const Mending::Trial lighter =
      mending.Try([&](Times& times) { ScaleRoles(graph, factors, times); });
  if (trial.gain < kMinGain) return;

  const Profile& profile = mending.profile();
  const Role& heavy = graph.roles[heaviest];
  const std::vector<int> processes = mending.ProcessesOf(heavy.lanes);
  const std::string ranks = NamesOf(profile, processes);
  const std::string subject = absl::StrCat(
      heavy.stage == kNone ? "The pipeline stage of " + ranks
                           : absl::StrCat("Pipeline stage ", heavy.stage, " (", ranks, ")"),
      " has more work than the rest");
  Finding finding = mending.FindingOnJob("uneven_stages", subject);
  if (heavy.stage != kNone) finding.stage = heavy.stage;
  finding.evidence.push_back(absl::StrCat(
      "It works ", TimeText(work_ns[heaviest]), " a step, against ", TimeText(others_ns),
      " in the other ", graph.roles.size() == 2 ? "stage" : Plural(graph.roles.size() - 1, "stage"),
      heavy.stage == kNone ? "." : ". Stages count from 0."));
  finding.evidence.push_back(
      absl::StrFormat("The gain is that of sharing its work out. Without its extra work, steps are "
                      "%.2f times as fast.",
                      lighter.speedup));
  finding.culprits = processes;
  for (const Lane& lane : graph.lanes) {
    if (lane.role != heaviest) finding.peers.push_back(lane.process);
  }
  finding.waits = WaitsBehind(mending, heavy.lanes);
  ExplainSlowRank(profile, processes[0], finding.peers,
                  (work_ns[heaviest] - others_ns) * graph.step_count, finding);
  if (finding.cause == RootCause::kGpu) finding.cause = RootCause::kCode;
  if (finding.cause == RootCause::kCode || finding.cause == RootCause::kUnknown) {
    finding.advice = absl::StrCat("Move layers from that stage to the others",
                                  processes.size() == 1 || heavy.stage == kNone
                                      ? ", or if it has no more than they do, check its hardware."
                                      : ".");
  }
  // Where work also varies from rank to rank, moving layers alone may give nothing. The two are
  // then one fault, with one gain.
  const auto uneven = std::ranges::find(findings, "uneven_work", &Finding::kind);
  if (uneven != findings.end() && trial.speedup < kMinGain) {
    const double alone = uneven->speedup.value_or(1);
    uneven->evidence.push_back(
        absl::StrFormat("%s: %s a step against %s. The gain is that of evening out both. Within "
                        "each stage alone it is %.2f.",
                        subject, TimeText(work_ns[heaviest]), TimeText(others_ns), alone));
    absl::StrAppend(&uneven->advice, " Then move layers from that stage to the others.");
    SetSpeedup(alone * trial.gain, *uneven);
    return mending.Keep(std::move(trial));
  }
  SetSpeedup(trial.speedup, finding);
  findings.push_back(std::move(finding));
  mending.Keep(std::move(trial));
}

}  // namespace planetrace::report
