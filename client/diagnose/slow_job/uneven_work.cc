#include <map>

#include "absl/strings/str_cat.h"
#include "client/diagnose/explain/explain.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/slow_job/slow_job.h"
#include "client/replay/replay.h"
#include "client/replay/what_if.h"

namespace planetrace::report {
namespace {

// The slowest of many ranks is always a little behind, so this takes a higher gain than other
// faults, and work that varies by this share of itself.
constexpr double kMinGainOfEvenWork = 1.1;
constexpr double kMinVariationShare = 0.08;
constexpr int kMinUnevenSteps = 3;
constexpr size_t kMaxStepsExplained = 256;

// How far a stretch of work lies from its own rank's mean, as a share of all work.
double VariationShareOf(const JobGraph& graph, const Times& times) {
  double all_ns = 0;
  double deviation_ns = 0;
  for (const Lane& lane : graph.lanes) {
    UsualWork usual;
    usual.Add(lane, times, [](const RankStep&) { return false; });
    for (const Stretch& stretch : lane.stretches) {
      all_ns += times.TotalOf(stretch);
      deviation_ns += std::abs(times.TotalOf(stretch) - usual.NsAt(stretch));
    }
  }
  return deviation_ns / all_ns;
}

// The rank that works longest in each step, by how much it exceeds the mean of its role.
std::vector<Stall> LongestInEachStep(const Mending& mending) {
  const JobGraph& graph = mending.graph();
  std::vector<Stall> longest(graph.step_count);
  for (const Role& role : graph.roles) {
    double sum_ns = 0;
    double count = 0;
    const auto by_index = StepsOfRole(graph, role);
    for (const auto& steps : by_index) {
      for (const RankStep* step : steps) sum_ns += mending.times().TotalOf(*step);
      count += static_cast<double>(steps.size());
    }
    for (const auto& steps : by_index) {
      for (const RankStep* step : steps) {
        const auto lost_ps =
            static_cast<int64_t>(1000 * (mending.times().TotalOf(*step) - sum_ns / count));
        if (lost_ps > longest[step->index].lost_ps) {
          longest[step->index] = {*step, graph.lanes[step->lane].process, lost_ps};
        }
      }
    }
  }
  std::erase_if(longest, [](const Stall& stall) { return stall.lost_ps == 0; });
  std::ranges::stable_sort(longest, std::greater(), &Stall::lost_ps);
  return longest;
}

}  // namespace

bool IsWorkUneven(const JobGraph& graph, const Times& times) {
  if (graph.lanes.size() < 2 || graph.step_count < kMinUnevenSteps) return false;
  if (!(VariationShareOf(graph, times) >= kMinVariationShare)) return false;
  Times even = times;
  EvenOutWork(graph, even);
  return ReplayStepNs(graph, times) >= kMinGainOfEvenWork * ReplayStepNs(graph, even);
}

void FindUnevenWork(Mending& mending, std::vector<Finding>& findings) {
  const JobGraph& graph = mending.graph();
  if (!IsWorkUneven(graph, mending.times())) return;
  std::vector<Stall> longest = LongestInEachStep(mending);
  if (longest.empty()) return;
  Mending::Trial trial = mending.Try([&](Times& times) { EvenOutWork(graph, times); });
  // Beside a worse fault it would only distract, as mending it alone gives nothing.
  if (trial.speedup < kMinGain && !findings.empty()) return;
  Finding finding =
      mending.FindingOnJob("uneven_work", "Work is uneven: a different rank is last each time");
  std::map<int, size_t> times_last;
  double lost_ns = 0;
  for (const Stall& stall : longest) {
    ++times_last[stall.process];
    lost_ns += ToNs(stall.lost_ps);
  }
  const size_t most =
      std::ranges::max_element(times_last, {}, [](auto& entry) { return entry.second; })->second;
  // One rank that is nearly always the longest, in too few steps to be sure of, is no such
  // turn-taking.
  if (5 * most > 4 * longest.size()) return;
  finding.evidence.push_back(
      absl::StrCat("A rank's work between two calls differs from its own mean by ",
                   PercentText(VariationShareOf(graph, mending.times())),
                   ", and the longest in a step by ", TimeText(lost_ns / graph.step_count), "."));
  finding.evidence.push_back(absl::StrCat(Plural(times_last.size(), "rank takes", "ranks take"),
                                          " turns at that in ", Plural(graph.step_count, "step"),
                                          ", and none in more than ", FormatCount(most), "."));
  finding.when = longest[0];
  longest.resize(std::min(longest.size(), kMaxStepsExplained));
  ExplainStalls(mending.profile(), longest, finding);
  // A rank that lacks a core shakes up the others' scheduling too.
  const auto lacks_core = [](const Finding& other) {
    return other.cause == RootCause::kCpuContention;
  };
  if (lacks_core(finding) && std::ranges::any_of(findings, lacks_core)) return;
  if (lacks_core(finding))
    finding.advice = "Find what else runs on the job's cores, and give each rank cores of its own.";
  // Where the model's own code or kernels take the time, it is the data that differs.
  if (finding.cause == RootCause::kGpu) finding.cause = RootCause::kCode;
  if (finding.cause == RootCause::kCode || finding.cause == RootCause::kUnknown) {
    finding.advice =
        "Give each rank the same amount of work in a step: batch or pack sequences by length, or "
        "balance the load on experts.";
  }
  SetSpeedup(trial.speedup, finding);
  findings.push_back(std::move(finding));
  mending.Keep(std::move(trial));
}

}  // namespace planetrace::report
