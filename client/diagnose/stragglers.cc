#include "client/diagnose/stragglers.h"

#include "client/scan/matching.h"

namespace planetrace::report {
namespace {

// Threads that are woken together start this far apart, and often in the same order.
constexpr int64_t kHostJitterPs = 100'000'000;

using LatenessByProcess = absl::flat_hash_map<int, Lateness>;

// Returns the two arrivals between which the median lies, if the one at `skip` is left out.
std::pair<const Arrival&, const Arrival&> MiddleOfOthers(std::span<const Arrival> arrivals,
                                                         size_t skip) {
  const auto other = [&](size_t i) -> const Arrival& { return arrivals[i < skip ? i : i + 1]; };
  return {other((arrivals.size() - 2) / 2), other((arrivals.size() - 1) / 2)};
}

// How a job's members are compared.
struct Comparison {
  bool uses_clocks = false;  // By their arrivals at collectives, not by their work in steps.
  Interval time{INT64_MIN, INT64_MAX};

  bool Counts(std::span<const Arrival> arrivals) const {
    // One rank may enter the barrier that follows training while another is still in its last step.
    const int64_t last_ps = std::ranges::max(arrivals, {}, &Arrival::start_ps).start_ps;
    return time.start_ps <= arrivals[0].start_ps && last_ps <= time.end_ps;
  }
};

void TallyMatch(const Profile& profile, std::span<const Arrival> arrivals, bool is_on_device,
                bool uses_clocks, LatenessByProcess& all, MemoryBudget& budget) {
  const size_t last = arrivals.size() - 1;
  for (size_t i = 0; i <= last; ++i) {
    const Arrival& arrival = arrivals[i];
    Lateness& result = all.try_emplace(arrival.process, Lateness{arrival.process}).first->second;
    const auto [low, high] = MiddleOfOthers(arrivals, i);
    int64_t gap_ps = arrival.start_ps - (low.start_ps + (high.start_ps - low.start_ps) / 2);
    const int64_t bound_ps = uses_clocks ? ClockBoundPs(profile, arrival.process, low.process) : 0;
    // All ranks leave a collective together, so one that really came late also spent less time in
    // it.
    if (bound_ps == kUnknownBound) gap_ps = std::min(gap_ps, low.ps() - arrival.ps());
    ++result.compared;
    const int64_t waited_until_ps = arrivals[last].start_ps;
    result.waiting.Add(arrival.start_ps,
                       uses_clocks ? std::min(waited_until_ps, arrival.end_ps) : waited_until_ps);
    if (gap_ps <= std::max(bound_ps, is_on_device ? 0 : kHostJitterPs)) continue;
    // Overlapping collectives, such as a step's gradient buckets, show one delay several times.
    result.late.Add(arrival.start_ps - gap_ps, arrival.start_ps);
    if (i == last) result.gaps_when_last.Add(gap_ps, budget);
  }
}

// Ranks start up at their own pace. So if there are enough steps, the comparison begins when the
// job's first step ends. Returns INT64_MIN if nothing is to be left out.
int64_t SteadyFromPs(const Profile& profile, const Job& job) {
  if (profile.window.start_ps > 0) return INT64_MIN;
  int64_t from_ps = INT64_MAX;
  for (const int i : job.members) {
    const std::vector<Step>& steps = profile.processes[i].steps;
    if (std::ssize(steps) < kEnoughSteps || steps[0].number >= kEarlySteps) continue;
    from_ps = std::min(from_ps, steps[0].end_ps);
  }
  return from_ps == INT64_MAX ? INT64_MIN : from_ps;
}

// The time in which a collective is part of training. Ranks wait for each other at start-up, and
// for the one that saves the model at the end, and neither makes a straggler.
Interval TrainingOf(const Profile& profile, const Job& job) {
  Interval time{INT64_MAX, INT64_MIN};
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    if (process.steps.empty()) continue;
    // In mid-run, what comes before the first whole step is the rest of another.
    const bool holds_start_up = process.step_numbers_are_local
                                    ? process.exits_after_steps
                                    : process.steps[0].number < kEarlySteps;
    time = {std::min(time.start_ps, holds_start_up ? process.training.start_ps : INT64_MIN),
            std::max(time.end_ps, process.training.end_ps)};
  }
  return time.start_ps == INT64_MAX ? Interval{INT64_MIN, INT64_MAX} : time;
}

// Collectives of unnamed subgroups pair up only now and then, and only by accident.
bool AreMostlyMatched(const Profile& profile, const Job& job, const Matches& matches) {
  size_t numbered = 0;
  size_t all = 0;
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    all += process.collectives.size();
    for (const Collective& item : process.collectives) {
      numbered += item.sequence == Collective::kNoSequence ? 0 : 1;
    }
  }
  return !matches.all().empty() && (numbered > 0 || matches.arrival_count() * 5 >= all);
}

Stragglers CompareAt(const Profile& profile, const Matches& matches, const Comparison& how) {
  Stragglers result;
  MemoryBudget budget;
  LatenessByProcess all;
  for (const Matches::Match& match : matches.all()) {
    const std::span<const Arrival> arrivals = matches.ArrivalsOf(match);
    if (!how.Counts(arrivals)) continue;
    TallyMatch(profile, arrivals, match.is_on_device, how.uses_clocks, all, budget);
    ++result.compared;
  }
  if (result.compared == 0) return result;
  result.method = how.uses_clocks ? Stragglers::Method::kCollectives : Stragglers::Method::kSteps;
  for (auto& [process, lateness] : all) result.processes.push_back(std::move(lateness));
  std::ranges::sort(result.processes, {}, [](const Lateness& entry) {
    return std::pair(-entry.late.ps(), entry.process);
  });
  return result;
}

}  // namespace

Stragglers MeasureLateness(const Profile& profile, const Job& job) {
  // A pipeline's first stage reaches each collective last, however fast it is. Where collectives
  // were folded, the few that are left say less than all the steps.
  const auto is_folded = [&](int i) { return profile.processes[i].folding.has_value(); };
  if (job.is_pipeline || std::ranges::any_of(job.members, is_folded)) {
    return CompareAt(profile, MatchSteps(profile, job), {});
  }
  const Matches matches = MatchCollectives(profile, job);
  const Comparison how{.uses_clocks = true, .time = TrainingOf(profile, job)};
  const auto counts_any = [&](const Comparison& comparison) {
    return std::any_of(matches.all().begin(), matches.all().end(), [&](const auto& match) {
      return comparison.Counts(matches.ArrivalsOf(match));
    });
  };
  if (!AreMostlyMatched(profile, job, matches) || !counts_any(how)) {
    return CompareAt(profile, MatchSteps(profile, job), {});
  }
  Comparison steady = how;
  steady.time.start_ps = SteadyFromPs(profile, job);
  const bool skips_first_step = steady.time.start_ps != INT64_MIN && counts_any(steady);
  Stragglers result = CompareAt(profile, matches, skips_first_step ? steady : how);
  result.skips_first_step = skips_first_step;
  return result;
}

}  // namespace planetrace::report
