#include "client/scan/matching.h"

#include <map>
#include <tuple>

#include "client/scan/group_members.h"
#include "client/scan/pipelines.h"
#include "proto/xplane/time_base.h"
#include "re2/re2.h"

namespace planetrace::report {
namespace {

// The collectives of one name and communicator on one host thread pool or GPU, by start.
struct Queue {
  int process = 0;
  std::vector<const Collective*> items;
  size_t at = 0;

  bool is_done() const { return at == items.size(); }
  const Collective& head() const { return *items[at]; }
};

// The communicator, the name, whether it ran on a device, and whether it has a sequence number.
using GroupKey = std::tuple<uint64_t, NameId, bool, bool>;

std::map<GroupKey, std::vector<Queue>> GroupCollectives(
    const Profile& profile, const Job& job, std::vector<Collective> ProcessProfile::*list) {
  std::map<GroupKey, std::vector<Queue>> groups;
  for (const int i : job.members) {
    absl::flat_hash_map<std::pair<GroupKey, int>, Queue> by_key;
    for (const Collective& item : profile.processes[i].*list) {
      const GroupKey key(item.communicator, item.name, item.device >= 0,
                         item.sequence != Collective::kNoSequence);
      by_key[{key, item.device}].items.push_back(&item);
    }
    std::map<std::pair<GroupKey, int>, Queue> queues(std::move_iterator(by_key.begin()),
                                                     std::move_iterator(by_key.end()));
    for (auto& [key, queue] : queues) {
      if (analysis::IsPointToPoint(profile.names[std::get<1>(key.first)])) continue;
      queue.process = i;
      groups[key.first].push_back(std::move(queue));
    }
  }
  return groups;
}

bool HasRoot(const std::string& name) {
  static const LazyRE2 kRooted = {
      "(?i)broadcast|bcast|(^|:|kernel_)(reduce|gather|scatter)($|_[^s])"};
  return RE2::PartialMatch(name, *kRooted);
}

void MatchByNumber(const std::vector<Queue>& queues, bool has_root, Matches& matches) {
  std::vector<std::pair<const Collective*, int>> all;
  for (const Queue& queue : queues) {
    for (const Collective* item : queue.items) all.emplace_back(item, queue.process);
  }
  std::sort(all.begin(), all.end(),
            [](auto& a, auto& b) { return a.first->sequence < b.first->sequence; });
  std::vector<Arrival> arrivals;
  for (size_t i = 0; i < all.size(); ++i) {
    const Collective& item = *all[i].first;
    arrivals.push_back({item, all[i].second, &item});
    if (i + 1 < all.size() && all[i + 1].first->sequence == item.sequence) continue;
    matches.Add(item, has_root, arrivals);
    arrivals.clear();
  }
}

// Skips each queue's next collective if it was over before the others' began: its partners lie
// before the window, or were lost. Returns whether it skipped any.
bool DropUnpartnered(const Profile& profile, std::vector<Queue>& queues, bool has_root) {
  const Queue* last = queues.data();
  int64_t first_ps = INT64_MAX;
  int64_t second_ps = INT64_MAX;
  for (const Queue& queue : queues) {
    const int64_t start_ps = queue.head().start_ps;
    if (start_ps > last->head().start_ps) last = &queue;
    second_ps = std::min(second_ps, std::max(first_ps, start_ps));
    first_ps = std::min(first_ps, start_ps);
    // The items of one queue lie far apart, among those of the process's other queues.
    constexpr size_t kAhead = 4;
    if (queue.at + kAhead < queue.items.size()) __builtin_prefetch(queue.items[queue.at + kAhead]);
  }
  const Interval latest = last->head();

  bool dropped = false;
  for (Queue& queue : queues) {
    const int64_t slack_ps =
        std::max<int64_t>(0, ClockBoundPs(profile, queue.process, last->process));
    const bool has_moved_on = queue.at + 1 < queue.items.size() &&
                              queue.items[queue.at + 1]->start_ps + slack_ps < latest.end_ps;
    const int64_t end_ps = queue.head().end_ps + slack_ps;
    if (end_ps < latest.start_ps && (!has_root || has_moved_on || end_ps < second_ps)) {
      ++queue.at;
      dropped = true;
    }
  }
  return dropped;
}

void MatchByTime(const Profile& profile, std::vector<Queue>& queues, Matches& matches) {
  if (queues.size() < 2) return;
  const Collective& sample = queues[0].head();
  const bool has_root = HasRoot(profile.names[sample.name]);
  // With no clock to trust, lists of one length are matched by order alone.
  const bool by_order =
      std::any_of(queues.begin(), queues.end(),
                  [&](const Queue& queue) {
                    return ClockBoundPs(profile, queue.process, queues[0].process) == kUnknownBound;
                  }) &&
      std::all_of(queues.begin(), queues.end(),
                  [&](const Queue& queue) { return queue.items.size() == queues[0].items.size(); });
  std::vector<Arrival> arrivals;
  while (true) {
    std::erase_if(queues, [](const Queue& queue) { return queue.is_done(); });
    if (queues.size() < 2) return;
    if (!by_order && DropUnpartnered(profile, queues, has_root)) continue;
    arrivals.clear();
    for (Queue& queue : queues) {
      const Collective* item = queue.items[queue.at++];
      arrivals.push_back({*item, queue.process, item});
    }
    matches.Add(sample, has_root, arrivals);
  }
}

// Some steps are numbered from the start of each process's window, so ranks can differ by one.
void RenumberFoundSteps(Profile& profile, const Job& job) {
  const std::vector<Step>* reference = nullptr;
  for (const int i : job.members) {
    ProcessProfile& process = profile.processes[i];
    if (!process.step_numbers_are_local || process.steps.empty()) continue;
    if (reference == nullptr) reference = &process.steps;
    std::map<int64_t, size_t> votes = {{0, 0}};
    for (const Step& step : process.steps) {
      const int64_t middle_ps = step.start_ps + step.ps() / 2;
      const auto same = std::partition_point(reference->begin(), reference->end(),
                                             [&](auto& other) { return other.end_ps < middle_ps; });
      if (same != reference->end() && same->start_ps <= middle_ps) {
        ++votes[same->number - step.number];
      }
    }
    const int64_t shift = std::max_element(votes.begin(), votes.end(), [](auto& a, auto& b) {
                            return a.second < b.second;
                          })->first;
    for (Step& step : process.steps) step.number += shift;
  }
}

// Processes that wait for each other enter a phase at different times and leave it together. If
// they do so regularly, this returns how much further apart they enter than they leave, and else 0.
double WaitingInPhase(const Profile& profile, std::vector<Queue>& queues) {
  size_t count = 0;
  for (const Queue& queue : queues) count += queue.items.size();
  Matches matches;
  MatchByTime(profile, queues, matches);
  double entry_ps = 0;
  double exit_ps = 0;
  for (const Matches::Match& match : matches.all()) {
    const std::span<const Arrival> arrivals = matches.ArrivalsOf(match);
    const auto [first, last] = std::minmax_element(
        arrivals.begin(), arrivals.end(), [](auto& a, auto& b) { return a.end_ps < b.end_ps; });
    entry_ps += static_cast<double>(arrivals.back().start_ps - arrivals.front().start_ps);
    exit_ps += static_cast<double>(last->end_ps - first->end_ps);
  }
  const bool is_regular = matches.all().size() >= 3 && matches.arrival_count() * 4 >= count * 3;
  return is_regular && entry_ps > 3 * exit_ps ? entry_ps - exit_ps : 0;
}

void InferCollectives(Profile& profile, const Job& job) {
  NameId best = kNoName;
  double most_ps = 0;
  if (std::all_of(job.members.begin(), job.members.end(),
                  [&](int i) { return profile.processes[i].collectives.empty(); })) {
    for (auto& [key, queues] : GroupCollectives(profile, job, &ProcessProfile::phases)) {
      const double waiting_ps = WaitingInPhase(profile, queues);
      if (waiting_ps > most_ps) best = std::get<1>(key);
      most_ps = std::max(most_ps, waiting_ps);
    }
  }
  for (const int i : job.processes) {
    ProcessProfile& process = profile.processes[i];
    for (const Collective& phase : std::exchange(process.phases, {})) {
      if (phase.name == best) process.collectives.push_back(phase);
    }
  }
  if (best == kNoName) return;
  profile.notes.push_back("The job shows no collectives, but its processes leave '" +
                          ShortFrameName(profile.names[best]) + "' together: it counts as one.");
}

void MeasureCollectivesInSteps(ProcessProfile& process) {
  const TimeInCollectives time(process);
  for (Step& step : process.steps) {
    if (process.folding && step.start_ps < process.folding->until_ps) continue;  // It has its own.
    step.collective_ps = time.Within(step);
  }
}

}  // namespace

void Matches::Add(const Collective& kind, bool has_root, std::vector<Arrival>& arrivals) {
  std::sort(arrivals.begin(), arrivals.end(), [](const Arrival& a, const Arrival& b) {
    return std::tie(a.process, b.start_ps) < std::tie(b.process, a.start_ps);
  });
  const auto end = std::unique(arrivals.begin(), arrivals.end(),
                               [](auto& a, auto& b) { return a.process == b.process; });
  const auto size = static_cast<size_t>(end - arrivals.begin());
  if (size < 2) return;
  std::sort(arrivals.begin(), end, [](const Arrival& a, const Arrival& b) {
    return std::tie(a.start_ps, a.process) < std::tie(b.start_ps, b.process);
  });
  matches_.push_back(
      {kind.name, kind.communicator, kind.device >= 0, has_root, arrivals_.size(), size});
  arrivals_.insert(arrivals_.end(), arrivals.begin(), end);
}

void Matches::SortByTime() {
  std::sort(matches_.begin(), matches_.end(), [&](const Match& a, const Match& b) {
    return arrivals_[a.first].start_ps < arrivals_[b.first].start_ps;
  });
}

Matches MatchCollectives(const Profile& profile, const Job& job) {
  Matches matches;
  for (auto& [key, queues] : GroupCollectives(profile, job, &ProcessProfile::collectives)) {
    if (std::get<3>(key)) {
      MatchByNumber(queues, HasRoot(profile.names[std::get<1>(key)]), matches);
    } else {
      MatchByTime(profile, queues, matches);
    }
  }
  matches.SortByTime();
  return matches;
}

Matches MatchSteps(const Profile& profile, const Job& job) {
  // A number comes round again when each epoch counts from zero.
  std::vector<std::tuple<int64_t, int, int, const Step*>> steps;
  for (const int i : job.members) {
    absl::flat_hash_map<int64_t, int> rounds;
    for (const Step& step : profile.processes[i].steps) {
      steps.emplace_back(step.number, rounds[step.number]++, i, &step);
    }
  }
  std::sort(steps.begin(), steps.end());
  Matches matches;
  std::vector<Arrival> arrivals;
  int64_t now_ps = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const auto& [number, round, process, step] = steps[i];
    const int64_t done_ps = now_ps + step->work_ps();
    arrivals.push_back({{done_ps, done_ps}, process});
    if (i + 1 < steps.size() && std::get<0>(steps[i + 1]) == number &&
        std::get<1>(steps[i + 1]) == round) {
      continue;
    }
    if (arrivals.size() > 1) {
      matches.Add({}, /*has_root=*/false, arrivals);
      now_ps = std::min(arrivals.back().start_ps, INT64_MAX / 4);
    }
    arrivals.clear();
  }
  return matches;
}

int64_t ClockBoundPs(const Profile& profile, int process, int other) {
  const HostProfile& a = profile.hosts[profile.processes[process].host];
  const HostProfile& b = profile.hosts[profile.processes[other].host];
  if (&a == &b) return 0;
  if (a.clock_bound_ns < 0 || b.clock_bound_ns < 0) return kUnknownBound;
  return (std::min(a.clock_bound_ns, kDayNs) + std::min(b.clock_bound_ns, kDayNs)) * 1000;
}

void LineUpProcesses(Profile& profile) {
  for (Job& job : profile.jobs) {
    CompleteGroupMembers(profile, job);
    RenumberFoundSteps(profile, job);
    InferCollectives(profile, job);
    InterpretTransfers(profile, job);
  }
  for (ProcessProfile& process : profile.processes) MeasureCollectivesInSteps(process);
}

}  // namespace planetrace::report
