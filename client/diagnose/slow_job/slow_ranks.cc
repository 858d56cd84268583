#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/diagnose/explain/explain.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/slow_job/slow_job.h"
#include "client/diagnose/slow_job/suspects.h"
#include "client/replay/replay.h"
#include "client/replay/what_if.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxExplained = 32;
constexpr size_t kMaxGroups = 8;

// Suspects that are slow for one reason, and about as slow.
struct SlowGroup {
  std::vector<Suspect> suspects;
  Finding explained;  // What is known of the first.
  Spread spread = Spread::kWhereLonger;

  std::vector<int> lanes() const {
    std::vector<int> lanes;
    lanes.reserve(suspects.size());
    for (const Suspect& suspect : suspects) lanes.push_back(suspect.lane);
    return lanes;
  }
};

// The suspects, and the work of the others in each step.
class Peers {
 public:
  Peers(const Mending& mending, const std::vector<Suspect>& suspects)
      : mending_(mending), is_suspect_(mending.graph().lanes.size()) {
    for (const Suspect& suspect : suspects) is_suspect_[suspect.lane] = true;
    for (const Role& role : mending.graph().roles) {
      std::vector<double>& medians_ns = work_ns_.emplace_back();
      for (const auto& steps : StepsOfRole(mending.graph(), role)) {
        std::vector<double> work_ns;
        for (const RankStep* step : steps) {
          if (!is_suspect_[step->lane]) work_ns.push_back(mending.times().TotalOf(*step));
        }
        medians_ns.push_back(work_ns.empty() ? INFINITY : Median(std::move(work_ns)));
      }
    }
  }

  // A suspect's stalls, which go far beyond its usual excess, are another fault, and are left in.
  double ExcessNs(const Suspect& suspect, const RankStep& step) const {
    constexpr double kMaxTimesUsual = 8;
    if (step.index < suspect.from) return 0;
    if (step.has_gaps || std::isinf(WorkNs(step))) return suspect.excess_ns;
    const double ns = mending_.times().TotalOf(step) - WorkNs(step);
    const bool is_stall = ns > kMaxTimesUsual * suspect.excess_ns && ns > mending_.usual_step_ns();
    return is_stall ? suspect.excess_ns : std::max(ns, 0.0);
  }
  // Infinite if no peer has that step.
  double WorkNs(const RankStep& step) const {
    return work_ns_[mending_.graph().lanes[step.lane].role][step.index];
  }

  std::vector<int> ProcessesBeside(int lane) const {
    const JobGraph& graph = mending_.graph();
    std::vector<int> lanes = graph.roles[graph.lanes[lane].role].lanes;
    std::erase_if(lanes, [&](int other) { return is_suspect_[other]; });
    return mending_.ProcessesOf(lanes);
  }

  void Mend(std::span<const SlowGroup* const> groups, Times& times) const {
    for (const Spread spread : {Spread::kWhereLonger, Spread::kEvenly}) {
      std::vector<const Suspect*> of_lane(is_suspect_.size());
      for (const SlowGroup* group : groups) {
        if (group->spread != spread) continue;
        for (const Suspect& suspect : group->suspects) of_lane[suspect.lane] = &suspect;
      }
      const auto excess_ns = [&](const RankStep& step) {
        return of_lane[step.lane] == nullptr ? 0 : ExcessNs(*of_lane[step.lane], step);
      };
      TakeOutWork(mending_.graph(), excess_ns, times, spread);
    }
  }

 private:
  const Mending& mending_;
  std::vector<bool> is_suspect_;              // By lane.
  std::vector<std::vector<double>> work_ns_;  // By role and step.
};

bool HaveOneCause(const Finding& a, const Finding& b) {
  // A whole GPU that is slow has its largest excess in any kernel.
  if (a.cause != b.cause || a.cause == RootCause::kGpu) return a.cause == b.cause;
  return a.causes.empty() || b.causes.empty() || a.causes[0].name == b.causes[0].name;
}

std::vector<SlowGroup> GroupSuspects(const Mending& mending, const Peers& peers,
                                     const std::vector<Suspect>& suspects) {
  std::vector<SlowGroup> groups;
  for (size_t i = 0; i < suspects.size(); ++i) {
    const Suspect& suspect = suspects[i];
    const Lane& lane = mending.graph().lanes[suspect.lane];
    const auto explain = [&] {
      Finding explained;
      double lost_ns = 0;
      for (const RankStep& step : lane.steps) lost_ns += peers.ExcessNs(suspect, step);
      explained.peers = peers.ProcessesBeside(suspect.lane);
      ExplainSlowRank(mending.profile(), lane.process, explained.peers, lost_ns, explained);
      return explained;
    };
    const bool is_explained = i < kMaxExplained;
    Finding explained = is_explained ? explain() : Finding();
    const auto group = std::ranges::find_if(groups, [&](const SlowGroup& other) {
      return 2 * suspect.excess_ns >= other.suspects[0].excess_ns &&
             (!is_explained || HaveOneCause(explained, other.explained));
    });
    if (group != groups.end()) {
      group->suspects.push_back(suspect);
    } else if (groups.size() < kMaxGroups) {
      groups.push_back({{suspect}, is_explained ? std::move(explained) : explain()});
    }
  }
  return groups;
}

void AddWorkEvidence(const Mending& mending, const Peers& peers, const SlowGroup& group,
                     Finding& finding) {
  const Suspect& worst = group.suspects[0];
  const Lane& lane = mending.graph().lanes[worst.lane];
  double own_ns = 0;
  double peers_ns = 0;
  int steps = 0;
  int slower = 0;
  const RankStep* first = nullptr;
  for (const RankStep& step : lane.steps) {
    if (step.index < worst.from || step.has_gaps || std::isinf(peers.WorkNs(step))) continue;
    if (first == nullptr) first = &step;
    own_ns += peers.WorkNs(step) + peers.ExcessNs(worst, step);
    peers_ns += peers.WorkNs(step);
    ++steps;
    slower += peers.ExcessNs(worst, step) >= worst.excess_ns / 2 ? 1 : 0;
  }
  if (first == nullptr) return;
  const int stage = mending.graph().roles[lane.role].stage;
  std::string subject = group.suspects.size() > 1 ? "The slowest, " + finding.process + "," : "It";
  finding.evidence.push_back(absl::StrCat(
      subject, " works ", TimeText(own_ns / steps), " a step, against ", TimeText(peers_ns / steps),
      stage == kNone ? " on its peers" : absl::StrCat(" on the rest of stage ", stage),
      ", and is slower in ", FormatCount(slower), " of ", Plural(steps, "step"), "."));
  if (worst.from == 0) return;
  finding.when = {first->start_ps, lane.steps.back().end_ps};
  finding.evidence.push_back(absl::StrCat(
      "It began with step ", first->number, ", ",
      TimeText(mending.profile().SinceOriginNs(first->start_ps)), " into the capture."));
}

Finding DescribeGroup(const Mending& mending, const Peers& peers, const SlowGroup& group) {
  const Profile& profile = mending.profile();
  const std::vector<int> lanes = group.lanes();
  const std::vector<int> processes = mending.ProcessesOf(lanes);
  const bool is_seen_to_hold_up = mending.graph().basis != JobGraph::Basis::kSteps;
  const char* s = lanes.size() == 1 ? "s" : "";
  Finding finding = FindingAbout(profile, processes, "straggler");
  finding.summary = absl::StrCat(
      SubjectOf(profile, processes), is_seen_to_hold_up ? " hold" : " work", s,
      is_seen_to_hold_up ? " up" : " longer than", " the others", group.explained.summary);
  AddWorkEvidence(mending, peers, group, finding);
  finding.evidence.insert(finding.evidence.end(), group.explained.evidence.begin(),
                          group.explained.evidence.end());
  finding.cause = group.explained.cause;
  finding.causes = group.explained.causes;
  finding.advice = group.explained.advice;
  finding.peers = group.explained.peers;
  finding.waits = WaitsBehind(mending, lanes);
  if (!finding.waits.empty()) {
    const Wait& wait = finding.waits[0];
    finding.evidence.push_back(absl::StrCat(
        "Each step, ", NamesOf(profile, wait.waiting),
        wait.waiting.size() == 1 ? " waits " : " wait ",
        TimeText(wait.ns / (mending.graph().step_count - group.suspects[0].from)), " for ",
        lanes.size() == 1 ? "it" : "them", " in ", ShortFrameName(wait.where),
        ", through no fault of ", wait.waiting.size() == 1 ? "its" : "their", " own."));
  }
  return finding;
}

}  // namespace

void FindSlowRanks(Mending& mending, std::vector<Finding>& findings) {
  const std::vector<Suspect> suspects = FindSuspects(mending);
  if (suspects.empty()) return;
  const Peers peers(mending, suspects);
  std::vector<SlowGroup> groups = GroupSuspects(mending, peers, suspects);
  const auto step_ns_without = [&](const SlowGroup* spared, int from) {
    std::vector<const SlowGroup*> mended;
    for (const SlowGroup& group : groups) {
      if (&group != spared) mended.push_back(&group);
    }
    Times times = mending.times();
    peers.Mend(mended, times);
    return ReplayStepNs(mending.graph(), times, from);
  };
  // Calls that overlap work fall at other places in a slow rank's step than in its victims'. So a
  // rank that is slow all through a step is brought into line better by scaling it.
  for (SlowGroup& group : groups) {
    const double where_longer_ns = step_ns_without(nullptr, 0);
    group.spread = Spread::kEvenly;
    if (step_ns_without(nullptr, 0) >= where_longer_ns) group.spread = Spread::kWhereLonger;
  }
  // Slow ranks hide each other, so each group is judged in a job that has no other.
  std::vector<const SlowGroup*> guilty;
  for (const SlowGroup& group : groups) {
    const int from = group.suspects[0].from;
    if (step_ns_without(&group, from) >= kMinGain * step_ns_without(nullptr, from)) {
      guilty.push_back(&group);
    }
  }
  if (guilty.empty()) return;
  Mending::Trial all = mending.Try([&](Times& times) { peers.Mend(guilty, times); });
  for (const SlowGroup* const& group : guilty) {
    Finding finding = DescribeGroup(mending, peers, *group);
    const auto mend = [&](Times& times) { peers.Mend({&group, 1}, times); };
    SetSpeedup(mending.Try(mend, group->suspects[0].from).speedup, finding);
    if (guilty.size() > 1) {
      finding.evidence.push_back(absl::StrFormat(
          "Other ranks are slow too. With all mended, steps are %.2f times as fast.", all.speedup));
      finding.cost = (1 - 1 / all.speedup) * group->suspects[0].excess_ns / suspects[0].excess_ns;
    }
    findings.push_back(std::move(finding));
  }
  mending.Keep(std::move(all));
}

}  // namespace planetrace::report
