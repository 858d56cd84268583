// Ranks against time: chooses the window, folds like ranks into lanes, and fills those.
#include <map>

#include "absl/strings/str_cat.h"
#include "client/report/picture_data.h"
#include "client/scan/matching.h"
#include "proto/base/exit_text.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxUnfoldedLanes = 32;
constexpr size_t kCulpritLanes = 8;
constexpr size_t kFoldedLanes = 16;  // And one more for each way in which ranks can differ.
constexpr size_t kOpenNamesToldApart = 3;
constexpr int64_t kUnlikeWaitsPerWindow = 20;  // Waits that differ by a twentieth are not alike.
constexpr size_t kTypicalSteps = 4;
constexpr size_t kTypicalCollectives = 12;
constexpr int64_t kWaitsPerLane = 800;
constexpr int64_t kWaitsPerTimeline = 9600;
constexpr int64_t kWaitsPerStepDrawn = 5;

const Job* JobOfFinding(const Profile& profile, const Finding& finding) {
  if (!finding.culprits.empty()) return &profile.jobs[profile.processes[finding.culprits[0]].job];
  if (profile.jobs.size() == 1) return profile.jobs.data();
  // Jobs that share a name cannot be told apart by it.
  if (std::ranges::count(profile.jobs, finding.job, &Job::name) != 1) return nullptr;
  return &*std::ranges::find(profile.jobs, finding.job, &Job::name);
}

// Of all runs of `count` items in a row, the one of the median length.
template <typename Item>
Interval TypicalRun(const std::vector<Item>& items, size_t count) {
  if (items.empty()) return {};
  count = std::min(count, items.size());
  std::vector<Interval> runs(items.size() - count + 1);
  for (size_t i = 0; i < runs.size(); ++i) {
    runs[i] = {items[i].start_ps, items[i + count - 1].end_ps};
  }
  const auto middle = runs.begin() + static_cast<ptrdiff_t>(runs.size() / 2);
  std::ranges::nth_element(runs, middle, {}, &Interval::ps);
  return *middle;
}

// By the first of these processes that has steps or collectives.
Interval TypicalStretch(const Profile& profile, const std::vector<int>& processes) {
  for (const int i : processes) {
    const ProcessProfile& process = profile.processes[i];
    if (!process.steps.empty()) return TypicalRun(process.steps, kTypicalSteps);
    if (!process.collectives.empty()) return TypicalRun(process.collectives, kTypicalCollectives);
  }
  return {};
}

std::optional<Interval> IncidentOf(const Profile& profile, const Finding& finding,
                                   const std::vector<int>& processes) {
  if (finding.kind != "died") {
    return finding.when.ps() > 0 ? std::optional(finding.when) : std::nullopt;
  }
  // From the first failure to the last.
  std::optional<Interval> deaths;
  for (const int i : processes) {
    const Ending* ending = profile.processes[i].ending.get();
    if (ending == nullptr || !HasFailed(ending->record)) continue;
    const Interval so_far = deaths.value_or(Interval{ending->time_ps, ending->time_ps});
    deaths = {std::min(so_far.start_ps, ending->time_ps), std::max(so_far.end_ps, ending->time_ps)};
  }
  return deaths;
}

// The incident with some usual steps on either side.
Interval WindowAround(const Profile& profile, const Interval& incident, int64_t typical_ps) {
  int64_t lead_ps = std::max(typical_ps, incident.ps() / 5);
  if (lead_ps == 0) lead_ps = profile.window.ps();
  const int64_t before_ps = std::max<int64_t>(incident.start_ps - profile.window.start_ps, 0);
  const int64_t after_ps = std::max<int64_t>(profile.window.end_ps - incident.end_ps, 0);
  return {incident.start_ps - std::min(lead_ps, before_ps),
          incident.end_ps + std::min(lead_ps, after_ps)};
}

class TimelineMaker {
 public:
  TimelineMaker(const Profile& profile, const Finding& finding, RankTimeline& timeline)
      : profile_(profile),
        window_(timeline.window),
        timeline_(timeline),
        is_at_fault_(WhoIsAtFault(profile, finding)),
        waited_ps_(profile.processes.size()) {}

  // The first `culprits` of the processes are the finding's.
  void AddLanes(const std::vector<int>& processes, size_t culprits) {
    for (const int i : processes) {
      const ProcessProfile& process = profile_.processes[i];
      waited_ps_[i] = TimeInCollectives(process).Within(window_) + InWindow(process.OldestOpen());
    }
    const size_t alone = processes.size() <= kMaxUnfoldedLanes ? processes.size()
                                                               : std::min(culprits, kCulpritLanes);
    std::vector<std::vector<int>> groups =
        Fold({processes.begin() + static_cast<ptrdiff_t>(alone), processes.end()});
    for (size_t i = 0; i < alone; ++i) groups.push_back({processes[i]});
    std::ranges::sort(groups);
    const int64_t waits =
        std::min(kWaitsPerLane, kWaitsPerTimeline / static_cast<int64_t>(groups.size()));
    for (std::vector<int>& group : groups) AddLane(group, window_.ps() / waits);
  }

 private:
  int64_t InWindow(const Interval& time) const {
    return time.OverlapPs(window_.start_ps, window_.end_ps);
  }
  bool EndsInWindow(const ProcessProfile& process) const {
    return process.ending && process.ending->time_ps >= window_.start_ps &&
           process.ending->time_ps <= window_.end_ps;
  }

  // Processes are alike if they agree in fault, in ending, in the collective that they hang in, and
  // in waiting more than, less than or as long as most. Each kind is then cut into runs of ranks.
  std::vector<std::vector<int>> Fold(std::vector<int> processes) const {
    if (processes.empty()) return {};
    const auto middle = processes.begin() + static_cast<ptrdiff_t>(processes.size() / 2);
    std::ranges::nth_element(processes, middle, {}, [&](int i) { return waited_ps_[i]; });
    const int64_t usual_ps = waited_ps_[*middle];
    const int64_t margin_ps = window_.ps() / kUnlikeWaitsPerWindow;
    std::ranges::sort(processes);

    std::map<NameId, size_t> open_names = {{kNoName, 0}};
    std::map<std::tuple<bool, bool, size_t, int>, std::vector<int>> kinds;
    for (const int i : processes) {
      const ProcessProfile& process = profile_.processes[i];
      const NameId open = InWindow(process.OldestOpen()) > 0 ? process.OldestOpen().name : kNoName;
      const size_t place =
          open_names.emplace(open, std::min(open_names.size(), kOpenNamesToldApart)).first->second;
      const int64_t excess_ps = waited_ps_[i] - usual_ps;
      const int waits = excess_ps > margin_ps ? 1 : excess_ps < -margin_ps ? -1 : 0;
      kinds[{is_at_fault_[i], EndsInWindow(process), place, waits}].push_back(i);
    }
    std::vector<std::vector<int>> groups;
    for (const auto& [kind, alike] : kinds) {
      const size_t runs = std::max<size_t>(1, kFoldedLanes * alike.size() / processes.size());
      const size_t first = groups.size();
      groups.resize(first + runs);
      for (size_t i = 0; i < alike.size(); ++i) {
        groups[first + i * runs / alike.size()].push_back(alike[i]);
      }
    }
    return groups;
  }

  void AddLane(std::vector<int>& group, int64_t grain_ps) {
    std::ranges::stable_sort(group, {}, [&](int i) { return waited_ps_[i]; });
    const int drawn = group[group.size() / 2];
    const ProcessProfile& process = profile_.processes[drawn];
    RankTimeline::Lane lane{
        .label = group.size() == 1 ? process.label : NamesOf(profile_, group),
        .process = process.label,
        .host = profile_.hosts[process.host].name,
        .processes = static_cast<int>(group.size()),
        .is_at_fault = is_at_fault_[drawn],
        .least_waited_ps = waited_ps_[group.front()],
        .most_waited_ps = waited_ps_[group.back()],
        .seen = {process.seen.start_ps, std::max(process.seen.end_ps, process.last_sample_ps)},
        .steps = StepsOf(process, grain_ps * kWaitsPerStepDrawn),
        .waits = SpansOf(process.collectives, &Collective::name, grain_ps),
        .compilations = SpansOf(process.signs.compilations, &Compilation::function, grain_ps)};
    if (lane.seen.start_ps > lane.seen.end_ps) lane.seen = {};
    if (const Collective& open = process.OldestOpen(); InWindow(open) > 0) {
      lane.open = open;
      lane.open_name = profile_.names[open.name];
      if (open.sequence != Collective::kNoSequence) {
        absl::StrAppend(&lane.open_name, " ", open.sequence);
      }
    }
    if (EndsInWindow(process)) {
      lane.end_ps = process.ending->time_ps;
      lane.ending = ExitText(process.ending->record);
    }
    timeline_.lanes.push_back(std::move(lane));
  }

  std::vector<RankTimeline::Steps> StepsOf(const ProcessProfile& process, int64_t grain_ps) const {
    std::vector<RankTimeline::Steps> all;
    for (const Step& step : process.steps) {
      if (InWindow(step) == 0) continue;
      // A long step stays apart from the short ones before it, since it may be the incident.
      const bool joins = !all.empty() && step.start_ps - all.back().start_ps < grain_ps &&
                         (step.ps() < grain_ps || step.start_ps < all.back().end_ps);
      if (!joins) all.push_back({step, step.number});
      RankTimeline::Steps& steps = all.back();
      steps.end_ps = std::max(steps.end_ps, step.end_ps);
      steps.last = step.number;
      steps.work_ps += step.work_ps();
      steps.parts += step.parts;
    }
    return all;
  }

  template <typename Item>
  std::vector<RankTimeline::Span> SpansOf(const std::vector<Item>& items, NameId Item::*name_of,
                                          int64_t grain_ps) {
    std::vector<RankTimeline::Span> all;
    for (const Item& item : items) {
      if (InWindow(item) == 0) continue;
      if (all.empty() ||
          item.start_ps >= std::max(all.back().end_ps, all.back().start_ps + grain_ps)) {
        const auto [name, is_new] = names_.emplace(item.*name_of, timeline_.names.size());
        if (is_new) timeline_.names.push_back(profile_.names[item.*name_of]);
        all.push_back({item, item.ps(), 1, name->second});
        continue;
      }
      RankTimeline::Span& span = all.back();
      span.covered_ps += item.OverlapPs(span.end_ps, INT64_MAX);
      span.end_ps = std::max(span.end_ps, item.end_ps);
      ++span.count;
    }
    return all;
  }

  const Profile& profile_;
  const Interval window_;
  RankTimeline& timeline_;
  const std::vector<bool> is_at_fault_;
  std::vector<int64_t> waited_ps_;  // By process.
  std::map<NameId, int> names_;     // Their places in the timeline's.
};

}  // namespace

std::optional<RankTimeline> MakeRankTimeline(const Profile& profile, const Finding& finding) {
  const Job* job = JobOfFinding(profile, finding);
  // Memory grows unseen by steps and collectives.
  if (job == nullptr || finding.kind == "memory_growth") return std::nullopt;
  std::vector<int> processes;
  std::vector<bool> is_listed(profile.processes.size());
  for (const std::vector<int>* list : {&finding.culprits, &job->members}) {
    for (const int i : *list) {
      if (!is_listed[i]) processes.push_back(i);
      is_listed[i] = true;
    }
  }

  RankTimeline timeline{.window = TypicalStretch(profile, processes),
                        .incident = IncidentOf(profile, finding, processes)};
  if (timeline.incident) {
    timeline.window = WindowAround(profile, *timeline.incident, timeline.window.ps());
  }
  // The typical steps of one process would be a plain bar.
  if (timeline.window.ps() <= 0 || processes.size() < (timeline.incident ? 1 : 2)) {
    return std::nullopt;
  }
  timeline.window_start_ns = profile.SinceOriginNs(timeline.window.start_ps);
  TimelineMaker(profile, finding, timeline).AddLanes(processes, finding.culprits.size());
  const auto shows_something = [&](const RankTimeline::Lane& lane) {
    return !lane.steps.empty() || !lane.waits.empty() || !lane.compilations.empty() ||
           lane.open.ps() > 0 || (!lane.ending.empty() && processes.size() > 1);
  };
  if (std::ranges::none_of(timeline.lanes, shows_something)) return std::nullopt;
  return timeline;
}

}  // namespace planetrace::report
