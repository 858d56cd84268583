#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "client/diagnose/slow_job/long_steps.h"
#include "client/diagnose/slow_job/slow_job.h"
#include "client/replay/replay.h"
#include "client/replay/what_if.h"
#include "client/scan/median_deviation.h"

namespace planetrace::report {
namespace {

// A stall adds this share of the usual step, and this many times what its rank's work varies by.
constexpr double kMinStallShare = 0.5;
constexpr double kMinTimesVariation = 8;
// Every machine has a hiccup now and then. So stalls need a higher gain than other faults, unless
// they come again and again from one source, or one is long enough for a person to notice.
constexpr double kMinGainOfStalls = 1.1;
constexpr size_t kMinRepeats = 3;
// Collections that keep coming are certain and easily mended, so they count from a lower gain.
constexpr double kMinGainOfGc = 1.02;
constexpr double kNoticedNs = 1e9;
// Ranks are at fault if they stall in the steps that hold this much of the loss.
constexpr double kMinOwnShare = 0.8;
// Stalls of changing ranks in more of the steps than this are how the job is: its work is uneven.
constexpr double kMaxRareShare = 0.25;
constexpr double kMaxTimesCommon = 1.5;

// A job that accumulates gradients may mark each batch as a step. Only some of those then hold the
// optimizer and the collectives, and they are compared with each other.
std::vector<std::vector<const RankStep*>> LikeSteps(const Mending& mending, const Lane& lane) {
  std::vector<const RankStep*> all;
  std::vector<const RankStep*> updating;
  std::vector<const RankStep*> accumulating;
  for (const RankStep& step : lane.steps) {
    all.push_back(&step);
    (mending.PartsOf(step).optimizer_ps > 0 ? updating : accumulating).push_back(&step);
  }
  if (updating.empty()) {
    accumulating.clear();
    for (const RankStep* step : all) (step->calls > 0 ? updating : accumulating).push_back(step);
  }
  if (std::min(updating.size(), accumulating.size()) < 2 ||
      updating.size() > accumulating.size() + 1)
    return {all};
  return {updating, accumulating};
}

// How far `value(step)` lies beyond the median of like steps, where `is_long(excess, variation)`.
template <typename Value, typename IsLong>
LongSteps FindOutliers(const Mending& mending, Value value, IsLong is_long) {
  LongSteps found;
  for (const Lane& lane : mending.graph().lanes) {
    if (std::ssize(lane.steps) < kEnoughSteps) continue;
    for (const std::vector<const RankStep*>& steps : LikeSteps(mending, lane)) {
      std::vector<double> values;
      values.reserve(steps.size());
      for (const RankStep* step : steps) values.push_back(value(*step));
      const auto [usual, variation] = MedianAndDeviationOf(values);
      for (size_t i = 0; i < values.size(); ++i) {
        if (steps[i]->has_gaps || !is_long(values[i] - usual, variation)) continue;
        found[steps[i]->index].push_back({steps[i], values[i] - usual});
      }
    }
  }
  for (auto& [index, steps] : found)
    std::ranges::stable_sort(steps, std::greater(), &LongStep::lost_ns);
  return found;
}

// The steps in which most ranks work longer than they usually do.
LongSteps FindCommonStalls(const Mending& mending) {
  LongSteps all = FindOutliers(
      mending, [&](const RankStep& step) { return mending.times().TotalOf(step); },
      [](double, double) { return true; });
  const auto of_most = [](const std::vector<LongStep>& steps) {
    return steps[steps.size() / 2].lost_ns;
  };
  std::vector<double> values_ns;
  values_ns.reserve(all.size());
  for (const auto& [index, steps] : all) values_ns.push_back(of_most(steps));
  const MedianAndDeviation usual = MedianAndDeviationOf(std::move(values_ns));
  const double min_ns =
      std::max(kMinStallShare * mending.usual_step_ns(), kMinTimesVariation * usual.deviation);
  std::erase_if(all, [&](const auto& entry) {
    return 2 * entry.second.size() <= mending.graph().lanes.size() ||
           !(of_most(entry.second) - usual.median > min_ns);
  });
  for (auto& [index, steps] : all) {
    // What a rank loses beyond the others is its own fault.
    const double common_ns = of_most(steps);
    for (LongStep& entry : steps)
      entry.lost_ns = std::clamp(entry.lost_ns, 0.0, kMaxTimesCommon * common_ns);
  }
  return all;
}

Mending::Trial TryWithout(const Mending& mending, const LongSteps& all) {
  absl::flat_hash_map<const RankStep*, double> lost_ns;
  for (const auto& [index, steps] : all) {
    for (const LongStep& entry : steps) lost_ns[entry.step] = entry.lost_ns;
  }
  const auto ns_of = [&](const RankStep& step) {
    const auto found = lost_ns.find(&step);
    return found == lost_ns.end() ? 0 : found->second;
  };
  return mending.Try([&](Times& times) { TakeOutWork(mending.graph(), ns_of, times); });
}

// The lanes to which nearly all of the loss goes back, the worst first.
std::vector<int> LanesAtFault(const LongSteps& all) {
  std::map<int, double> led_ns;
  double all_ns = 0;
  for (const auto& [index, steps] : all) {
    all_ns += steps[0].lost_ns;
    for (const LongStep& entry : steps) {
      if (Leads(entry, steps)) led_ns[entry.step->lane] += steps[0].lost_ns;
    }
  }
  std::vector<int> lanes;
  for (const auto& [lane, ns] : led_ns) {
    if (ns >= kMinOwnShare * all_ns) lanes.push_back(lane);
  }
  std::ranges::stable_sort(lanes, std::greater(), [&](int lane) { return led_ns[lane]; });
  return lanes;
}

void FindGcPauses(Mending& mending, std::vector<Finding>& findings) {
  // Each collection is timed, so there is no noise to stand out from.
  const double min_ns = (kMinGain - 1) * mending.usual_step_ns();
  const LongSteps pauses = FindOutliers(
      mending,
      [&](const RankStep& step) { return mending.ExposedNs(step, mending.PartsOf(step).gc_ps); },
      [&](double excess_ns, double) { return excess_ns > min_ns; });
  if (pauses.empty()) return;
  Mending::Trial trial = TryWithout(mending, pauses);
  if (trial.gain < (pauses.size() < kMinRepeats ? kMinGain : kMinGainOfGc)) return;
  // Any rank's turn can come, so it takes several pauses to blame one.
  const bool may_blame = pauses.size() >= 2 * kMinRepeats && mending.graph().lanes.size() > 1;
  std::vector<int> at_fault = may_blame ? LanesAtFault(pauses) : std::vector<int>();
  if (2 * at_fault.size() > mending.graph().lanes.size()) at_fault.clear();
  const std::string what = CostText("Garbage collections", trial.speedup);
  Finding finding = DescribeStalls(mending, pauses, at_fault, what);
  if (at_fault.empty()) finding.summary = mending.FindingOnJob("slow_steps", what).summary;
  SetSpeedup(trial.speedup, finding);
  findings.push_back(std::move(finding));
  mending.Keep(std::move(trial));
}

bool IsWorthAFinding(const Mending& mending, const LongSteps& stalls, double gain,
                     bool has_one_source) {
  const double min_gain =
      has_one_source && stalls.size() >= kMinRepeats ? kMinGain : kMinGainOfStalls;
  return gain >= min_gain ||
         LongestOf(stalls).lost_ns >= std::max(kNoticedNs, mending.usual_step_ns());
}

void JudgeStalls(Mending& mending, const LongSteps& stalls, bool are_of_all,
                 std::vector<Finding>& findings) {
  if (stalls.empty()) return;
  const std::vector<int> at_fault = are_of_all ? std::vector<int>() : LanesAtFault(stalls);
  Mending::Trial trial = TryWithout(mending, stalls);
  if (!IsWorthAFinding(mending, stalls, trial.gain, !at_fault.empty() || !PaceText(stalls).empty()))
    return;
  const double share = static_cast<double>(stalls.size()) / mending.graph().step_count;
  if (!are_of_all) {
    // Where lengths vary widely, the longest of them look like stalls, and may all be one rank's.
    const double times_usual = LongestOf(stalls).lost_ns / mending.usual_step_ns();
    const bool is_one_ranks = !at_fault.empty() && mending.graph().step_count >= 3 * kEnoughSteps;
    const bool is_far_out = times_usual >= (is_one_ranks ? 2 : kMinTimesVariation);
    if (!is_far_out && IsWorkUneven(mending.graph(), trial.times)) return;
    if (at_fault.empty() && share > kMaxRareShare && IsWorkUneven(mending.graph(), mending.times()))
      return;
  }
  Finding finding =
      DescribeStalls(mending, stalls, at_fault, CostText("Unusually slow steps", trial.speedup));
  SetSpeedup(trial.speedup, finding);
  findings.push_back(std::move(finding));
  mending.Keep(std::move(trial));
}

// Steps that are long though no rank that was seen works longer in them.
void FindSlowMeetings(const Mending& mending, const std::set<int>& explained,
                      std::vector<Finding>& findings) {
  const JobGraph& graph = mending.graph();
  if (graph.lanes.size() < 2 && graph.calls.empty()) return;
  LongSteps stalls = FindOutliers(
      mending, [&](const RankStep& step) { return ToNs(step.ps()) - graph.measured.TotalOf(step); },
      [&](double ns, double variation_ns) {
        return ns >= std::max(mending.usual_step_ns(), kMinTimesVariation * variation_ns);
      });
  double lost_ns = 0;
  std::erase_if(stalls, [&](const auto& entry) {
    // A rank that stalls after a step's last collective holds up the others in the next.
    const auto& [index, steps] = entry;
    if (steps.size() < graph.lanes.size() || explained.contains(index) ||
        explained.contains(index - 1))
      return true;
    lost_ns += steps.back().lost_ns;
    return false;
  });
  if (stalls.empty()) return;
  const double all_ns = MeasuredStepNs(graph) * graph.step_count;
  const double speedup = all_ns / (all_ns - lost_ns);
  if (!IsWorthAFinding(mending, stalls, speedup, /*has_one_source=*/false)) return;
  Finding finding = mending.FindingOnJob("slow_steps", CostText("Unusually slow steps", speedup));
  absl::StrAppend(&finding.summary, ", inside collectives");
  AddStepEvidence(mending, stalls, /*names_rank=*/false, finding);
  finding.evidence.emplace_back(
      "Every rank that was captured waits in them, and none works longer.");
  const bool spans_hosts = std::ranges::any_of(graph.lanes, [&](const Lane& lane) {
    const auto& processes = mending.profile().processes;
    return processes[lane.process].host != processes[graph.lanes[0].process].host;
  });
  if (graph.has_unseen_ranks) {
    finding.advice = "Capture every rank: one that is missing may be the cause.";
  } else if (spans_hosts) {
    finding.cause = RootCause::kNetwork;
    finding.advice =
        "Look for retransmissions, flapping links or other jobs' traffic at those times.";
  } else {
    finding.advice = "Look at what else the machine ran at those times.";
  }
  SetSpeedup(speedup, finding);
  findings.push_back(std::move(finding));
}

}  // namespace

void FindSlowSteps(Mending& mending, std::vector<Finding>& findings) {
  const JobGraph& graph = mending.graph();
  const auto find_stalls = [&](const Times& times) {
    return FindOutliers(
        mending, [&](const RankStep& step) { return times.TotalOf(step); },
        [&](double ns, double variation_ns) {
          return ns > 0 && ns >= std::max(kMinStallShare * mending.usual_step_ns(),
                                          kMinTimesVariation * variation_ns);
        });
  };
  std::set<int> explained;
  for (const auto& [index, steps] : find_stalls(graph.measured)) explained.insert(index);
  FindGcPauses(mending, findings);
  JudgeStalls(mending, FindCommonStalls(mending), /*are_of_all=*/true, findings);
  LongSteps of_some = find_stalls(mending.times());
  std::erase_if(of_some, [&](const auto& entry) {
    const auto leads = [&](const LongStep& step) { return Leads(step, entry.second); };
    return 2 * std::ranges::count_if(entry.second, leads) > std::ssize(graph.lanes);
  });
  JudgeStalls(mending, of_some, /*are_of_all=*/false, findings);
  const auto is_link = [](const Finding& finding) { return finding.kind == "slow_link"; };
  if (std::ranges::none_of(findings, is_link)) FindSlowMeetings(mending, explained, findings);
}

}  // namespace planetrace::report
