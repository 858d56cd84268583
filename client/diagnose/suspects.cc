#include "client/diagnose/suspects.h"

#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "client/replay/what_if.h"

namespace planetrace::report {
namespace {

// The chance that noise alone makes a suspect of any rank of a job stays below this.
constexpr double kMaxChance = 0.005;
// With too few steps for that, it must be slower in each by this many times the widest swing.
constexpr double kMinTimesSwing = 3;
// Healthy GPUs differ a little, steadily. A suspect is this many standard deviations beyond them.
constexpr double kMinTimesSpread = 4;
// A rank may have become slow only lately. The last half is tried too, then the last half of that,
// down to this many steps. There its excess must be this share of the step time.
constexpr int kMinRecentSteps = 10;
constexpr double kMinRecentShare = 0.2;

// How one lane compares with its peers, step by step.
struct Comparisons {
  std::vector<const RankStep*> steps;
  std::vector<double> excess_ns;
  std::vector<Placing> placings;
};

double MeanOf(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

std::map<int, Comparisons> CompareWithPeers(const Mending& mending, const Role& role, int from) {
  std::map<int, Comparisons> lanes;
  std::vector<std::pair<double, const RankStep*>> work;
  const auto by_index = StepsOfRole(mending.graph(), role);
  for (const std::vector<const RankStep*>& steps : std::span(by_index).subspan(from)) {
    if (steps.size() < 2) continue;
    work.clear();
    for (const RankStep* step : steps) work.emplace_back(mending.times().TotalOf(*step), step);
    std::ranges::sort(work, {}, [](auto& entry) { return entry.first; });
    const auto count = static_cast<int>(work.size());
    int first_equal = 0;
    for (int i = 0; i < count; ++i) {
      const auto other = [&](int at) { return work[at < i ? at : at + 1].first; };
      if (work[i].first > work[first_equal].first) first_equal = i;
      Comparisons& lane = lanes[work[i].second->lane];
      lane.steps.push_back(work[i].second);
      lane.excess_ns.push_back(work[i].first -
                               (other((count - 2) / 2) + other((count - 1) / 2)) / 2);
      lane.placings.push_back({count - first_equal, count});
    }
  }
  return lanes;
}

// The mean, with the highest quarter cut down to the rest, so that a few stalls count for nothing.
double SteadyPartOf(std::vector<double> values) {
  const auto cap = values.begin() + (std::ssize(values) - 1) * 3 / 4;
  std::ranges::nth_element(values, cap);
  std::fill(cap, values.end(), *cap);
  return MeanOf(values);
}

double SteadyDelayOf(const Comparisons& lane) {
  std::vector<double> delays_ns = lane.excess_ns;
  for (double& ns : delays_ns) ns = std::max(ns, 0.0);
  return SteadyPartOf(std::move(delays_ns));
}

// The furthest that a step's work lies from its lane's mean.
double SwingOf(const Mending& mending, const Comparisons& lane) {
  std::vector<double> work_ns;
  work_ns.reserve(lane.steps.size());
  for (const RankStep* step : lane.steps) work_ns.push_back(mending.times().TotalOf(*step));
  const auto [least, most] = std::ranges::minmax(work_ns);
  const double mean_ns = MeanOf(work_ns);
  return std::max(most - mean_ns, mean_ns - least);
}

template <typename Value>
double MeanOverSteps(const Comparisons& lane, Value value) {
  double sum = 0;
  for (const RankStep* step : lane.steps) sum += value(*step);
  return sum / static_cast<double>(lane.steps.size());
}

// The step from which on the lane is slow: the tail of its steps that gains most over half its
// excess.
int OnsetOf(const Comparisons& lane, double excess_ns) {
  size_t onset = 0;
  double best = 0;
  double sum = 0;
  for (size_t i = lane.steps.size(); i-- > 0;) {
    sum += std::clamp(lane.excess_ns[i], 0.0, excess_ns) - excess_ns / 2;
    if (sum > best) std::tie(best, onset) = std::pair(sum, i);
  }
  // A rank that is slow in every other step has no onset, and nor has one with a few good steps.
  const std::span<const double> before = std::span(lane.excess_ns).first(onset);
  const bool has_onset = std::ssize(before) >= kMinRecentSteps && MeanOf(before) < excess_ns / 4 &&
                         std::ssize(lane.steps) - std::ssize(before) >= kMinRecentSteps;
  return has_onset ? lane.steps[onset]->index : 0;
}

std::vector<Suspect> SuspectsAmong(const Mending& mending, const Role& role, int from) {
  const JobGraph& graph = mending.graph();
  const std::map<int, Comparisons> lanes = CompareWithPeers(mending, role, from);
  // No gain can be larger than the excess, so a smaller one needs no test.
  const double min_ns = mending.usual_step_ns() * (from == 0 ? 1 - 1 / kMinGain : kMinRecentShare);
  const auto own_cost = [&](const RankStep& step) { return mending.OwnCostNs(step); };
  std::vector<Suspect> suspects;
  std::vector<double> others_ns;
  std::vector<double> own_costs_ns;
  double swing_ns = 0;
  // Being early gives the job nothing back, so a rank whose pace is erratic costs more than its
  // mean.
  std::vector<double> delays_ns;
  delays_ns.reserve(lanes.size());
  for (const auto& [index, lane] : lanes) delays_ns.push_back(SteadyDelayOf(lane));
  if (lanes.empty()) return {};
  std::ranges::sort(delays_ns);
  const double usual_delay_ns = delays_ns[(delays_ns.size() - 1) / 2];
  const auto excess_of = [&](const Comparisons& lane) {
    return std::max(SteadyPartOf(lane.excess_ns), SteadyDelayOf(lane) - usual_delay_ns);
  };
  // The ranks of a slow host lose about as much each, so some may fall just short.
  const auto host_of = [&](int lane) {
    return mending.profile().processes[graph.lanes[lane].process].host;
  };
  std::set<int> slow_hosts;
  for (const auto& [index, lane] : lanes) {
    if (excess_of(lane) >= min_ns) slow_hosts.insert(host_of(index));
  }
  for (const auto& [index, lane] : lanes) {
    const double excess_ns = excess_of(lane);
    if (excess_ns >= (slow_hosts.contains(host_of(index)) ? min_ns / 2 : min_ns) &&
        lane.steps.size() > 1) {
      suspects.push_back({index, from, excess_ns});
    } else {
      others_ns.push_back(SteadyPartOf(lane.excess_ns));
      own_costs_ns.push_back(MeanOverSteps(lane, own_cost));
      swing_ns = std::max(swing_ns, SwingOf(mending, lane));
    }
  }
  if (others_ns.empty()) return {};
  const double middle_ns = Median(others_ns);
  for (double& ns : others_ns) ns = std::abs(ns - middle_ns);
  constexpr double kDeviationsPerMad = 1.48;
  const double spread_ns = others_ns.size() < 4 ? 0 : kDeviationsPerMad * Median(others_ns);
  const double usual_cost_ns = Median(own_costs_ns);

  std::erase_if(suspects, [&](const Suspect& suspect) {
    const Comparisons& lane = lanes.at(suspect.lane);
    if (suspect.excess_ns < kMinTimesSpread * spread_ns) return true;
    // The estimate of our own cost may be off by as much as it differs from the peers'.
    if (suspect.excess_ns < std::abs(MeanOverSteps(lane, own_cost) - usual_cost_ns)) return true;
    // If it still waits for longer than it is late, a rank that nobody captured is later yet.
    const auto waiting = [&](const RankStep& step) {
      return ToNs(step.ps()) - graph.measured.TotalOf(step);
    };
    if (graph.has_unseen_ranks && MeanOverSteps(lane, waiting) > suspect.excess_ns) return true;
    return false;
  });
  std::map<int, double> chances;  // By lane.
  std::map<int, double> host_excess_ns;
  for (const Suspect& suspect : suspects) {
    const Comparisons& lane = lanes.at(suspect.lane);
    const bool stands_apart = std::ranges::min(lane.excess_ns) >=
                              std::max(kMinTimesSwing * swing_ns, MeanOf(lane.excess_ns) / 2);
    const double chance = chances[suspect.lane] =
        stands_apart ? 0 : ChanceOfPlacings(lane.placings);
    if (chance * static_cast<double>(graph.lanes.size()) > kMaxChance) continue;
    double& ns = host_excess_ns[host_of(suspect.lane)];
    ns = std::max(ns, suspect.excess_ns);
  }
  std::erase_if(suspects, [&](const Suspect& suspect) {
    const double chance = chances[suspect.lane];
    // The few that share a host with a slow rank are not picked from the whole job.
    const auto host = host_excess_ns.find(host_of(suspect.lane));
    const bool is_like_its_host =
        host != host_excess_ns.end() && 2 * suspect.excess_ns >= host->second;
    return chance * (is_like_its_host ? 1 : static_cast<double>(graph.lanes.size())) > kMaxChance;
  });
  return suspects;
}

}  // namespace

double ChanceOfPlacings(std::span<const Placing> placings) {
  // Chernoff's bound. Each step scores log(among / place), and for any power p, the chance of a sum
  // S or more is at most the product of the steps' means of exp(p * score), over exp(p * S).
  std::map<int, double> steps;  // By `among`.
  double score = 0;
  for (const Placing& placing : placings) {
    ++steps[placing.among];
    score += std::log(static_cast<double>(placing.among) / placing.place);
  }
  double best = 0;
  for (const double power : {0.06, 0.12, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 4.0, 8.0, 16.0}) {
    double bound = -power * score;
    for (const auto& [among, count] : steps) {
      double sum = 0;
      for (int place = 1; place <= among; ++place)
        sum += std::pow(static_cast<double>(among) / place, power);
      bound += count * std::log(sum / among);
    }
    best = std::min(best, bound);
  }
  return std::exp(best);
}

std::vector<Suspect> FindSuspects(const Mending& mending) {
  const JobGraph& graph = mending.graph();
  std::vector<Suspect> all;
  for (const Role& role : graph.roles) {
    if (role.lanes.size() < 2) continue;
    std::vector<Suspect> suspects = SuspectsAmong(mending, role, 0);
    for (int steps = graph.step_count / 2; suspects.empty() && steps >= kMinRecentSteps;
         steps /= 2) {
      suspects = SuspectsAmong(mending, role, graph.step_count - steps);
    }
    if (suspects.empty()) continue;
    const std::map<int, Comparisons> lanes = CompareWithPeers(mending, role, 0);
    for (Suspect& suspect : suspects) {
      const Comparisons& lane = lanes.at(suspect.lane);
      suspect.from = OnsetOf(lane, suspect.excess_ns);
      all.push_back(suspect);
    }
  }
  std::ranges::stable_sort(all, std::greater(), &Suspect::excess_ns);
  return all;
}

}  // namespace planetrace::report
