#include "client/diagnose/stragglers.h"

#include <cmath>

#include "client/scan/matching.h"

namespace planetrace::report {
namespace {

// Threads that are woken together start this far apart, and often in the same order.
constexpr int64_t kHostJitterPs = 100'000'000;

// A straggler is late for at least kMinCostShare of the time, and kMinTimesPeers as long as its
// peers are. Its gaps must also be too consistent to be chance (kMinStandardErrors). One that is
// late only now and then must cost more, and stand far out from the others' noise (the two kRare
// limits).
constexpr double kMinCostShare = 0.05;
constexpr double kMinTimesPeers = 3;
constexpr double kMinStandardErrors = 3.5;
constexpr double kRareMinCostShare = 0.1;
constexpr double kRareMinTimesNoise = 8;
constexpr int64_t kMinRepeats = 8;
constexpr double kMinLoneStallNs = 1e9;

struct LatenessTally {
  Lateness result;
  TimeInCollectives in_collectives;
  absl::flat_hash_map<uint64_t, int64_t> left_ps;  // When it last left each communicator.
  double gap_sum = 0;                              // Early arrivals count against it.
  double gap_squares = 0;
  double noise = 0;    // How far apart the earlier half arrived at the same collectives.
  Interval kept_back;  // How long it stayed in its last collective after others had left.
};

// Returns the two arrivals between which the median lies, if the one at `skip` is left out.
std::pair<const Arrival&, const Arrival&> MiddleOfOthers(std::span<const Arrival> arrivals,
                                                         size_t skip) {
  const auto other = [&](size_t i) -> const Arrival& { return arrivals[i < skip ? i : i + 1]; };
  return {other((arrivals.size() - 2) / 2), other((arrivals.size() - 1) / 2)};
}

// How long each process has spent in other groups' collectives since its last one in this group.
std::vector<int64_t> WaitsElsewhere(std::span<const Arrival> arrivals, uint64_t communicator,
                                    std::vector<LatenessTally>& tallies) {
  std::vector<int64_t> waits_ps;
  waits_ps.reserve(arrivals.size());
  for (const Arrival& arrival : arrivals) {
    LatenessTally& tally = tallies[arrival.process];
    const int64_t left_ps = std::exchange(tally.left_ps[communicator], arrival.end_ps);
    waits_ps.push_back(tally.in_collectives.Within({left_ps, arrival.start_ps}));
  }
  return waits_ps;
}

// How a job's members are compared.
struct Comparison {
  bool uses_clocks = false;  // By their arrivals at collectives, not by their work in steps.
  bool has_unseen_ranks = false;
  Interval time{INT64_MIN, INT64_MAX};

  bool Counts(std::span<const Arrival> arrivals) const {
    // One rank may enter the barrier that follows training while another is still in its last step.
    const int64_t last_ps = std::ranges::max(arrivals, {}, &Arrival::start_ps).start_ps;
    return time.start_ps <= arrivals[0].start_ps && last_ps <= time.end_ps;
  }
};

void TallyMatch(const Profile& profile, std::span<const Arrival> arrivals,
                std::span<const int64_t> elsewhere_ps, bool is_on_device, const Comparison& how,
                std::vector<LatenessTally>& tallies, MemoryBudget& budget) {
  const bool uses_clocks = how.uses_clocks;
  const size_t last = arrivals.size() - 1;
  const int64_t noise_ps = arrivals[last / 2].start_ps - arrivals[last / 4].start_ps;
  const int64_t first_exit_ps =
      std::min_element(arrivals.begin(), arrivals.end(), [](auto& a, auto& b) {
        return a.end_ps < b.end_ps;
      })->end_ps;
  const bool some_left_early = uses_clocks && first_exit_ps < arrivals[last].start_ps;
  for (size_t i = 0; i <= last; ++i) {
    const Arrival& arrival = arrivals[i];
    LatenessTally& tally = tallies[arrival.process];
    Lateness& result = tally.result;
    const auto [low, high] = MiddleOfOthers(arrivals, i);
    int64_t gap_ps = arrival.start_ps - (low.start_ps + (high.start_ps - low.start_ps) / 2);
    const int64_t bound_ps = uses_clocks ? ClockBoundPs(profile, arrival.process, low.process) : 0;
    if (bound_ps == kUnknownBound) {
      // All ranks leave a collective together, so one that really came late also spent less time in
      // it.
      gap_ps = std::min(gap_ps, low.ps() - arrival.ps());
      result.clock_bound_ps = kUnknownBound;
    } else if (result.clock_bound_ps != kUnknownBound) {
      result.clock_bound_ps = std::max(result.clock_bound_ps, bound_ps);
    }
    // Time that it lost waiting in another group, such as its tensor-parallel one, is not its
    // fault.
    if (uses_clocks && gap_ps > 0) {
      gap_ps -= std::clamp<int64_t>(elsewhere_ps[i] - elsewhere_ps[&low - &arrivals[0]], 0, gap_ps);
    }
    // A broadcast lets some ranks go while others must wait for the last to arrive. Those that
    // waited then come late to the next collective, which is not their fault either.
    if (gap_ps > 0 && tally.kept_back.end_ps <= arrival.start_ps) {
      gap_ps -= std::min(gap_ps, tally.kept_back.ps());
    }
    // A rank that was not captured can keep back those that share a subgroup with it in the same
    // way.
    const bool may_be_kept = how.has_unseen_ranks || (some_left_early && bound_ps != kUnknownBound);
    tally.kept_back = {may_be_kept ? first_exit_ps : arrival.end_ps, arrival.end_ps};
    // If even the last captured rank waits for longer than this gap, an uncaptured one was later
    // still.
    if (how.has_unseen_ranks && gap_ps > 0 && gap_ps < arrivals[last].ps()) gap_ps = 0;
    if (std::abs(gap_ps) <= std::max(bound_ps, is_on_device ? 0 : kHostJitterPs)) gap_ps = 0;

    ++result.compared;
    const int64_t waited_until_ps = arrivals[last].start_ps;
    result.waiting.Add(arrival.start_ps,
                       uses_clocks ? std::min(waited_until_ps, arrival.end_ps) : waited_until_ps);
    const auto gap = static_cast<double>(gap_ps);
    tally.gap_sum += gap;
    tally.gap_squares += gap * gap;
    tally.noise += static_cast<double>(noise_ps);
    if (gap_ps <= 0) continue;
    // Overlapping collectives, such as a step's gradient buckets, show one delay several times.
    result.late.Add(arrival.start_ps - gap_ps, arrival.start_ps);
    if (i == last) result.gaps_when_last.Add(gap_ps, budget);
  }
}

bool IsStraggler(const LatenessTally& tally, double peers_ps, double span_ps) {
  const auto cost_ps = static_cast<double>(tally.result.late.ps());
  const double share = (cost_ps - peers_ps) / span_ps;
  if (!(share >= kMinCostShare) || cost_ps < kMinTimesPeers * peers_ps) return false;
  if (tally.gap_sum >= kMinStandardErrors * std::sqrt(tally.gap_squares)) return true;
  if (share < kRareMinCostShare) return false;
  // In a broadcast even punctual ranks arrive far apart, which inflates the noise. So a delay that
  // repeats is measured against the peers' lateness alone.
  const bool repeats = tally.result.gaps_when_last.count() >= kMinRepeats;
  return tally.gap_sum >= kRareMinTimesNoise * std::max(repeats ? 0 : tally.noise, peers_ps);
}

// One stall that dwarfs every other process's longest, however much healthy time is around it.
bool HasLoneStall(std::span<const LatenessTally> tallies, size_t index) {
  const auto longest_ns = [](const LatenessTally& tally) {
    return tally.result.gaps_when_last.count() == 0 ? 0 : tally.result.gaps_when_last.max_ns();
  };
  const double stall_ns = longest_ns(tallies[index]);
  if (stall_ns < kMinLoneStallNs || tallies[index].result.compared < kMinRepeats) return false;
  return std::ranges::all_of(tallies, [&](const LatenessTally& other) {
    return &other == &tallies[index] || stall_ns >= kRareMinTimesNoise * longest_ns(other);
  });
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

void Judge(std::vector<LatenessTally> tallies, Stragglers& result) {
  std::erase_if(tallies, [](const LatenessTally& tally) { return tally.result.compared == 0; });
  std::stable_sort(tallies.begin(), tallies.end(),
                   [](const LatenessTally& a, const LatenessTally& b) {
                     return a.result.late.ps() > b.result.late.ps();
                   });
  for (size_t i = 0; i < tallies.size(); ++i) {
    const size_t middle = (tallies.size() - 1) / 2;
    const LatenessTally& peer = tallies[middle < i ? middle : middle + 1];
    tallies[i].result.is_straggler =
        IsStraggler(tallies[i], static_cast<double>(peer.result.late.ps()),
                    static_cast<double>(result.span_ps)) ||
        HasLoneStall(tallies, i);
    result.processes.push_back(tallies[i].result);
  }
}

// `tallies` is by process. Those of the job's members are used up.
Stragglers CompareAt(const Profile& profile, const Job& job, const Matches& matches,
                     const Comparison& how, std::vector<LatenessTally>& tallies) {
  Stragglers result;
  MemoryBudget budget;
  Interval span{how.uses_clocks ? INT64_MAX : 0, 0};
  for (const Matches::Match& match : matches.all()) {
    const std::span<const Arrival> arrivals = matches.ArrivalsOf(match);
    const std::vector<int64_t> elsewhere_ps = WaitsElsewhere(arrivals, match.communicator, tallies);
    if (!how.Counts(arrivals)) continue;
    TallyMatch(profile, arrivals, elsewhere_ps, match.is_on_device, how, tallies, budget);
    span = {std::min(span.start_ps, arrivals[0].start_ps),
            std::max(span.end_ps, arrivals.back().end_ps)};
    ++result.compared;
  }
  if (result.compared == 0) return result;
  std::vector<LatenessTally> members;
  int64_t unrecorded_ps = INT64_MAX;
  for (const int i : job.members) {
    members.push_back(std::move(tallies[i]));
    const ProcessProfile& process = profile.processes[i];
    if (!how.uses_clocks) continue;
    unrecorded_ps = std::min(
        unrecorded_ps, process.steps.empty() ? process.unrecorded_ps
                                             : process.training.ps() - process.in_training.wall_ps);
    if (process.steps.empty()) continue;
    // A few collectives cover little time, though the job was at work around them.
    span.start_ps =
        std::min(span.start_ps, std::max(how.time.start_ps, process.steps.front().start_ps));
  }
  result.method = how.uses_clocks ? Stragglers::Method::kCollectives : Stragglers::Method::kSteps;
  result.span_ps = span.ps() - (unrecorded_ps < span.ps() ? unrecorded_ps : 0);
  Judge(std::move(members), result);
  return result;
}

Stragglers CompareMembers(const Profile& profile, const Job& job,
                          std::vector<LatenessTally>& tallies) {
  const Matches matches = MatchCollectives(profile, job);
  const auto shows_none = [&](int i) { return profile.processes[i].collectives.empty(); };
  Comparison how{.uses_clocks = true, .time = TrainingOf(profile, job)};
  how.has_unseen_ranks =
      job.world_size > 0 &&
      (!job.is_whole || std::any_of(job.members.begin(), job.members.end(), shows_none));
  const auto counts_any = [&](const Comparison& comparison) {
    return std::any_of(matches.all().begin(), matches.all().end(), [&](const auto& match) {
      return comparison.Counts(matches.ArrivalsOf(match));
    });
  };
  // A pipeline's first stage reaches each collective last, however fast it is.
  if (job.is_pipeline || !AreMostlyMatched(profile, job, matches) || !counts_any(how)) {
    return CompareAt(profile, job, MatchSteps(profile, job), {}, tallies);
  }
  Comparison steady = how;
  steady.time.start_ps = SteadyFromPs(profile, job);
  const bool skips_first_step = steady.time.start_ps != INT64_MIN && counts_any(steady);
  Stragglers result = CompareAt(profile, job, matches, skips_first_step ? steady : how, tallies);
  result.skips_first_step = skips_first_step;
  return result;
}

}  // namespace

std::vector<Stragglers> FindStragglers(const Profile& profile) {
  std::vector<LatenessTally> tallies;
  tallies.reserve(profile.processes.size());
  for (const ProcessProfile& process : profile.processes) {
    tallies.push_back({{static_cast<int>(tallies.size())}, TimeInCollectives(process)});
  }
  std::vector<Stragglers> results;
  results.reserve(profile.jobs.size());
  for (const Job& job : profile.jobs) results.push_back(CompareMembers(profile, job, tallies));
  return results;
}

}  // namespace planetrace::report
