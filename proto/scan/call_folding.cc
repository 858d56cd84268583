#include "proto/scan/call_folding.h"

#include <map>

#include "proto/scan/call_pattern.h"
#include "proto/scan/time_in_collectives.h"

namespace planetrace::report {
namespace {

constexpr size_t kCallsKeptAnyway = 16;

// A thread that enters another call was not waiting until then for those that are still open.
TimeInCollectives TimeBlocked(const ProcessProfile& process) {
  const std::vector<Collective>& calls = process.collectives;
  std::vector<Interval> blocked;
  blocked.reserve(calls.size());
  for (auto call = calls.begin(); call != calls.end(); ++call) {
    int64_t from_ps = call->end_ps - ExposureOf(process, *call).idle_ps;
    if (call->device == Collective::kOnHost) {
      const auto later =
          std::ranges::lower_bound(call + 1, calls.end(), call->end_ps, {}, &Collective::start_ps);
      from_ps = std::prev(later)->start_ps;
    }
    if (from_ps < call->end_ps) blocked.push_back({from_ps, call->end_ps});
  }
  return TimeInCollectives(std::move(blocked));
}

// Where collectives have no ends, the first of each step is all that shows who comes late.
std::vector<Collective> FirstEntriesOfSteps(const ProcessProfile& process) {
  std::vector<Collective> firsts;
  int64_t from_ps = process.steps[0].start_ps;
  for (const Step& step : process.steps) {
    const auto first =
        std::ranges::lower_bound(process.collectives, from_ps, {}, &Collective::start_ps);
    if (first == process.collectives.end()) break;
    if (first->start_ps < step.end_ps && first->ps() == 0) firsts.push_back(*first);
    from_ps = std::max(from_ps, step.end_ps);
  }
  return firsts;
}

std::vector<Folding::Repeated> HeaviestCalls(const ProcessProfile& process) {
  constexpr size_t kMostKinds = 8;
  std::map<std::tuple<uint64_t, NameId, int, int64_t>, Folding::Repeated> kinds;
  for (const Collective& call : process.collectives) {
    if (call.bytes <= 0 || call.ps() == 0 || call.communicator == 0) continue;
    Folding::Repeated& kind = kinds[{call.communicator, call.name, call.peer, call.bytes}];
    if (kind.count++ == 0 || call.ps() < kind.shortest.ps()) kind.shortest = call;
  }
  std::vector<Folding::Repeated> heaviest;
  heaviest.reserve(kinds.size());
  for (const auto& [key, kind] : kinds) heaviest.push_back(kind);
  std::ranges::stable_sort(heaviest, std::greater(), [](const Folding::Repeated& kind) {
    return static_cast<double>(kind.shortest.bytes) * static_cast<double>(kind.count);
  });
  heaviest.resize(std::min(heaviest.size(), kMostKinds));
  heaviest.shrink_to_fit();
  return heaviest;
}

void KeepEarliestCalls(size_t count, ProcessProfile& process) {
  if (count >= process.collectives.size()) return;
  process.collectives.resize(count);
  process.has_more_collectives = true;
}

// How many of its latest calls are worth keeping, if there is that much room.
size_t CallsOfUse(const ProcessProfile& process, size_t room) {
  const std::vector<Step>& steps = process.steps;
  // They may show how the process came to a halt.
  if (ToNs(process.seen.end_ps - steps.back().end_ps) > 2 * process.step_times.mean_ns())
    return room;
  // A replay takes a third as many calls as lists hold, and needs some steps of them.
  const size_t replayed = room / 3 + 1;
  const int64_t from_ps = std::span(process.collectives).last(replayed)[0].start_ps;
  const bool has_steps =
      std::ssize(steps) >= kEnoughSteps && steps.end()[-kEnoughSteps].start_ps >= from_ps;
  return has_steps ? replayed : std::min(room, kCallsKeptAnyway);
}

void KeepLatestCalls(const Profile& profile, size_t max_kept, ProcessProfile& process) {
  Folding& folding = process.folding.emplace(FoldingOf(profile, process));
  const TimeInCollectives time(process);
  for (Step& step : process.steps) step.collective_ps = time.Within(step);
  std::vector<Collective> kept = FirstEntriesOfSteps(process);
  // A hang is told by the last few, so some room is theirs in any case.
  const size_t room = std::max(max_kept - std::min(max_kept, kept.size()), max_kept / 4 + 1);
  const std::span<const Collective> latest =
      std::span(process.collectives).last(CallsOfUse(process, room));
  folding.until_ps = latest[0].start_ps;
  std::erase_if(kept, [&](const Collective& call) { return call.start_ps >= folding.until_ps; });
  kept.insert(kept.end(), latest.begin(), latest.end());
  process.collectives = std::move(kept);
}

void DropEarliestSteps(size_t dropped, ProcessProfile& process) {
  const auto drop = [dropped](auto& list) {
    list.erase(list.begin(), list.begin() + std::min(dropped, list.size()));
    list.shrink_to_fit();
  };
  drop(process.steps);
  drop(process.own_cost.step_ps);
  process.first_step_is_start_up = false;
  std::erase_if(process.collectives,
                [&](const Collective& call) { return call.end_ps < process.steps[0].start_ps; });
  // These sums are of the steps that have parts, and are not known for each.
  const size_t with_parts = process.steps_with_parts - std::min(process.steps_with_parts, dropped);
  analysis::StepParts& phases = process.phases_in_collectives;
  for (int64_t* ps : {&process.ps_in_collectives, &phases.loading_ps, &phases.forward_ps,
                      &phases.backward_ps, &phases.optimizer_ps}) {
    *ps = static_cast<int64_t>(SumPs(*ps) * with_parts /
                               std::max<size_t>(process.steps_with_parts, 1));
  }
  process.steps_with_parts = with_parts;
}

}  // namespace

Folding FoldingOf(const Profile& profile, const ProcessProfile& process) {
  Folding folding{.heaviest = HeaviestCalls(process)};
  const TimeInCollectives blocked = TimeBlocked(process);
  folding.waited_ps.reserve(process.steps.size());
  const Step* before = nullptr;
  for (const Step& step : process.steps) {
    const bool follows = before != nullptr && step.number <= before->number + 1;
    folding.waited_ps.push_back(
        blocked.Within({follows ? before->end_ps : step.start_ps, step.end_ps}));
    before = &step;
  }

  std::vector<const Collective*> calls;
  calls.reserve(process.collectives.size());
  for (const Collective& call : process.collectives) calls.push_back(&call);
  // A partner goes by the index of the first call to or from it.
  std::map<std::pair<uint64_t, int>, int> partners;
  const auto partner_of = [&](size_t i) {
    if (calls[i]->peer < 0) return CallHabits::kNobody;
    return partners.try_emplace({calls[i]->communicator, calls[i]->peer}, i).first->second;
  };
  Directions directions(profile.names);
  folding.habits = HabitsOf(calls, IterationEnds(profile, process), directions, partner_of);
  if (folding.habits.upstream != CallHabits::kNobody) {
    folding.first_receive = *calls[folding.habits.upstream];
  }
  return folding;
}

void KeepLatest(size_t max_kept, ProcessProfile& process) {
  const auto keep_last = [max_kept](std::vector<Collective>& calls) {
    if (calls.size() <= max_kept) return false;
    calls.erase(calls.begin(), calls.end() - static_cast<std::ptrdiff_t>(max_kept));
    calls.shrink_to_fit();
    return true;
  };
  const std::vector<Step>& steps = process.steps;
  if (steps.empty()) keep_last(process.collectives);
  const auto steps_before = [&](const Collective& call) -> size_t {
    return std::ranges::lower_bound(steps, call.start_ps, {}, &Step::start_ps) - steps.begin();
  };
  size_t dropped = steps.size() - std::min(steps.size(), max_kept);
  if (std::exchange(process.has_more_collectives, false) && !process.collectives.empty()) {
    dropped = std::max(dropped, steps_before(process.collectives[0]));
  }
  // Phases matter only if the ranks wait in one, so they may not leave too few steps for the rest.
  if (keep_last(process.phases) && steps_before(process.phases[0]) + kEnoughSteps <= steps.size()) {
    dropped = std::max(dropped, steps_before(process.phases[0]));
  }
  if (dropped > 0) DropEarliestSteps(std::min(dropped, steps.size() - 1), process);
}

void FoldCollectives(const Profile& profile, size_t max_kept, ProcessProfile& process) {
  std::vector<Collective>& calls = process.collectives;
  if (process.steps.empty()) {
    KeepEarliestCalls(max_kept, process);
  } else if (process.has_more_steps && calls.size() > max_kept) {
    const auto later =
        std::ranges::upper_bound(calls, process.steps.back().end_ps, {}, &Collective::start_ps);
    KeepEarliestCalls(later - calls.begin() + 1, process);
  }
  if (calls.size() > max_kept) KeepLatestCalls(profile, max_kept, process);
  calls.shrink_to_fit();
  for (GpuUse& gpu : process.gpus) {
    Interval kept{process.folding ? process.folding->until_ps : INT64_MIN, INT64_MAX};
    if (process.has_more_collectives && !calls.empty()) {
      kept.end_ps = std::ranges::max(calls, {}, &Collective::end_ps).end_ps;
    }
    gpu.overlaps.Trim(kept, max_kept);
  }
}

}  // namespace planetrace::report
