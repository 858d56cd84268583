#include "client/diagnose/slow_job/long_steps.h"

#include "absl/strings/str_cat.h"
#include "client/diagnose/explain/explain.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/slow_job/slow_job.h"

namespace planetrace::report {

const LongStep& LongestOf(const LongSteps& all) {
  return std::ranges::max_element(all, {}, [](auto& entry) { return entry.second[0].lost_ns; })
      ->second[0];
}

std::string PaceText(const LongSteps& all) {
  std::map<int64_t, size_t> gaps;
  const RankStep* last = nullptr;
  for (const auto& [index, steps] : all) {
    if (last != nullptr) ++gaps[steps[0].step->number - last->number];
    last = steps[0].step;
  }
  for (const auto& [gap, count] : gaps) {
    if (count < 2 || 3 * count < 2 * (all.size() - 1)) continue;
    return gap == 1 ? ", mostly in a row" : absl::StrCat(", one in every ", gap);
  }
  return "";
}

void AddStepEvidence(const Mending& mending, const LongSteps& all, bool names_rank,
                     Finding& finding) {
  const Profile& profile = mending.profile();
  const RankStep& worst = *LongestOf(all).step;
  const std::string& label = profile.processes[mending.graph().lanes[worst.lane].process].label;
  finding.when = worst;
  finding.evidence.push_back(
      absl::StrCat(FormatCount(all.size()), " of ", Plural(mending.graph().step_count, "step"),
                   all.size() == 1 ? " is" : " are", " slow", PaceText(all), "."));
  finding.evidence.push_back(
      absl::StrCat("The worst is step ", worst.number, ", ",
                   TimeText(profile.SinceOriginNs(worst.start_ps)), " into the capture, where ",
                   names_rank ? label : "the job", " loses ", TimeText(LongestOf(all).lost_ns),
                   ". The usual step takes ", TimeText(mending.usual_step_ns()), "."));
}

Finding DescribeStalls(const Mending& mending, const LongSteps& all,
                       const std::vector<int>& at_fault, const std::string& what) {
  constexpr size_t kMaxStallsExplained = 256;
  const Profile& profile = mending.profile();
  const JobGraph& graph = mending.graph();
  Finding finding = mending.FindingOnJob("slow_steps", what);
  std::vector<Stall> stalls;
  for (const auto& in_step : all) {
    const std::vector<LongStep>& steps = in_step.second;
    const auto leader = std::ranges::find_if(steps, [&](const LongStep& entry) {
      return at_fault.empty() || (Leads(entry, steps) && entry.step->lane == at_fault[0]);
    });
    if (leader == steps.end()) continue;
    stalls.push_back({*leader->step, graph.lanes[leader->step->lane].process,
                      static_cast<int64_t>(leader->lost_ns * 1000)});
  }
  std::ranges::stable_sort(stalls, std::greater(), &Stall::lost_ps);
  const size_t count = stalls.size();
  stalls.resize(std::min(stalls.size(), kMaxStallsExplained));
  if (!at_fault.empty()) {
    const std::vector<int> processes = mending.ProcessesOf(at_fault);
    finding = FindingAbout(profile, processes, "slow_steps");
    finding.summary = absl::StrCat(SubjectOf(profile, processes), " held up the others ",
                                   count == 1 ? "once" : Plural(count, "time"), ", for ",
                                   count == 1 ? "" : "up to ", TimeText(ToNs(stalls[0].lost_ps)));
    finding.waits = WaitsBehind(mending, at_fault);
  }
  finding.culprits = at_fault.empty() ? std::vector{stalls[0].process} : finding.culprits;
  for (const Lane& lane : graph.lanes) {
    if (std::ranges::count(finding.culprits, lane.process) == 0)
      finding.peers.push_back(lane.process);
  }
  const std::vector<LongStep>& worst = all.at(LongestOf(all).step->index);
  AddStepEvidence(mending, all, 2 * worst.size() <= graph.lanes.size(), finding);
  ExplainStalls(profile, stalls, finding);
  return finding;
}

std::string CostText(const char* subject, double speedup) {
  return absl::StrCat(subject, " cost ", PercentText(1 - 1 / speedup), " of the step time");
}

}  // namespace planetrace::report
