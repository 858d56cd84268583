#include "client/diagnose/slow_job/suspects.h"

#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "client/diagnose/slow_job/chance.h"
#include "client/replay/what_if.h"
#include "client/scan/median_deviation.h"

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
constexpr double kMaxShareUnseen = 0.1;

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

// Judges the lanes of one role by their steps from one index on.
class Inquiry {
 public:
  Inquiry(const Mending& mending, const Role& role, int from, Chances& chances)
      : mending_(mending),
        from_(from),
        lanes_(CompareWithPeers(mending, role, from)),
        chances_(chances),
        // No gain can be larger than the excess, so a smaller one needs no test.
        min_ns_(mending.usual_step_ns() * (from == 0 ? 1 - 1 / kMinGain : kMinRecentShare)) {}

  std::vector<Suspect> FindSuspects() {
    if (lanes_.empty()) return {};
    MeasureExcess();
    if (!MeasureNoise()) return {};
    std::map<int, std::vector<int>> by_host;
    for (const auto& [index, lane] : lanes_) {
      by_host[mending_.profile().processes[mending_.graph().lanes[index].process].host].push_back(
          index);
    }
    const std::set<int> slow_hosts = HostsThatStandOut(by_host);
    std::vector<Suspect> suspects;
    for (const auto& [host, lanes] : by_host) {
      std::vector<int> slow = SuspectsOnHost(lanes, /*has_other_hosts=*/by_host.size() > 1);
      if (slow_hosts.contains(host)) SuspectWholeHost(lanes, slow);
      for (const int lane : slow) suspects.push_back({lane, from_, excess_ns_[lane]});
    }
    return suspects;
  }

 private:
  void MeasureExcess() {
    // Being early gives the job nothing back, so an erratic rank costs more than its mean.
    std::vector<double> delays_ns;
    delays_ns.reserve(lanes_.size());
    for (const auto& [index, lane] : lanes_) delays_ns.push_back(SteadyDelayOf(lane));
    std::ranges::sort(delays_ns);
    const double usual_ns = delays_ns[(delays_ns.size() - 1) / 2];
    for (const auto& [index, lane] : lanes_) {
      excess_ns_[index] = std::max(SteadyPartOf(lane.excess_ns), SteadyDelayOf(lane) - usual_ns);
    }
  }

  // From the lanes that are above suspicion. Returns whether there are any.
  bool MeasureNoise() {
    constexpr double kDeviationsPerMad = 1.48;
    constexpr size_t kMinLanesForSpread = 4;
    std::vector<double> levels_ns;
    std::vector<double> own_costs_ns;
    for (const auto& [index, lane] : lanes_) {
      if (excess_ns_[index] >= min_ns_) continue;
      levels_ns.push_back(SteadyPartOf(lane.excess_ns));
      own_costs_ns.push_back(OwnCostOf(lane));
      swing_ns_ = std::max(swing_ns_, SwingOf(mending_, lane));
    }
    if (levels_ns.size() >= kMinLanesForSpread) {
      spread_ns_ = kDeviationsPerMad * MedianAndDeviationOf(levels_ns).deviation;
    }
    usual_own_cost_ns_ = Median(own_costs_ns);
    return !levels_ns.empty();
  }

  bool LacksManyRanks() const {
    const JobGraph& graph = mending_.graph();
    return graph.has_unseen_ranks &&
           static_cast<double>(graph.lanes.size()) <
               (1 - kMaxShareUnseen) * static_cast<double>(mending_.job().world_size);
  }

  double OwnCostOf(const Comparisons& lane) const {
    return MeanOverSteps(lane, [&](const RankStep& step) { return mending_.OwnCostNs(step); });
  }

  bool StandsOut(int index, double min_ns, double max_chance) {
    const JobGraph& graph = mending_.graph();
    const Comparisons& lane = lanes_.at(index);
    const double excess_ns = excess_ns_[index];
    if (lane.steps.size() < 2 || excess_ns < std::max(min_ns, kMinTimesSpread * spread_ns_))
      return false;
    // The estimate of our own cost may be off by as much as it differs from the peers'.
    if (excess_ns < std::abs(OwnCostOf(lane) - usual_own_cost_ns_)) return false;
    // If it still waits for longer than it is late, a rank that nobody captured may be later yet.
    // But all ranks wait in a pipeline or for transfers, and a large job often lacks a host or two.
    const auto waiting = [&](const RankStep& step) {
      return ToNs(step.ps()) - graph.measured.TotalOf(step);
    };
    if (LacksManyRanks() && MeanOverSteps(lane, waiting) > excess_ns) return false;
    const double least_ns = std::ranges::min(lane.excess_ns);
    return least_ns >= std::max(kMinTimesSwing * swing_ns_, MeanOf(lane.excess_ns) / 2) ||
           chances_.Of(lane.placings) <= max_chance;
  }

  std::vector<int> SuspectsOnHost(const std::vector<int>& lanes, bool has_other_hosts) {
    const double max_chance = kMaxChance / static_cast<double>(mending_.graph().lanes.size());
    std::vector<int> sure = lanes;
    std::erase_if(sure, [&](int lane) { return !StandsOut(lane, min_ns_, max_chance); });
    if (sure.empty() || !has_other_hosts) return sure;
    // The ranks of a slow host lose about as much each, so some may fall just short.
    const double most_ns =
        excess_ns_[std::ranges::max(sure, {}, [&](int lane) { return excess_ns_[lane]; })];
    std::vector<int> alike = lanes;
    std::erase_if(alike, [&](int lane) {
      return !std::ranges::binary_search(sure, lane) && !StandsOut(lane, most_ns / 2, kMaxChance);
    });
    return 2 * alike.size() > lanes.size() ? alike : sure;
  }

  // The ranks of a host whose cores are taken lose time by turns, so in a few steps none of them
  // need stand out alone. Here each host is placed among the others by its median rank.
  std::set<int> HostsThatStandOut(const std::map<int, std::vector<int>>& by_host) {
    std::map<int, std::vector<std::pair<double, int>>> by_step;  // Each host's excess.
    for (const auto& [host, lanes] : by_host) {
      std::map<int, std::vector<double>> excess_ns;  // By step.
      for (const int index : lanes) {
        const Comparisons& lane = lanes_.at(index);
        for (size_t i = 0; i < lane.steps.size(); ++i)
          excess_ns[lane.steps[i]->index].push_back(lane.excess_ns[i]);
      }
      for (auto& [step, values] : excess_ns)
        by_step[step].emplace_back(Median(std::move(values)), host);
    }
    std::map<int, std::vector<Placing>> placings;
    for (auto& [step, hosts] : by_step) {
      std::ranges::sort(hosts);
      for (const auto& [ns, host] : hosts) {
        const auto first_equal = std::ranges::lower_bound(hosts, std::pair(ns, -1));
        placings[host].push_back(
            {static_cast<int>(hosts.end() - first_equal), static_cast<int>(hosts.size())});
      }
    }
    const double max_chance =
        kMaxChance / static_cast<double>(by_host.size() * mending_.graph().roles.size());
    std::set<int> slow;
    for (const auto& [host, own] : placings) {
      if (by_host.at(host).size() > 1 && chances_.Of(own) <= max_chance) slow.insert(host);
    }
    return slow;
  }

  // On a host that stands out, a rank needs no more evidence than an excess that matters, if most
  // of them have one. What one rank lost in a few steps is then a worse estimate than their median.
  void SuspectWholeHost(std::vector<int> lanes, std::vector<int>& suspects) {
    const size_t on_host = lanes.size();
    std::erase_if(lanes, [&](int lane) {
      return !std::ranges::binary_search(suspects, lane) &&
             !StandsOut(lane, min_ns_, /*max_chance=*/1);
    });
    if (2 * lanes.size() <= on_host || lanes.size() == suspects.size()) return;
    std::vector<double> excess_ns;
    excess_ns.reserve(lanes.size());
    for (const int lane : lanes) excess_ns.push_back(excess_ns_[lane]);
    const double median_ns = Median(std::move(excess_ns));
    for (const int lane : lanes) excess_ns_[lane] = std::max(excess_ns_[lane], median_ns);
    suspects = std::move(lanes);
  }

  const Mending& mending_;
  const int from_;
  const std::map<int, Comparisons> lanes_;
  Chances& chances_;
  const double min_ns_;
  std::map<int, double> excess_ns_;  // By lane.
  double swing_ns_ = 0;
  double spread_ns_ = 0;
  double usual_own_cost_ns_ = 0;
};

}  // namespace

std::vector<Suspect> FindSuspects(const Mending& mending) {
  const JobGraph& graph = mending.graph();
  Chances chances;
  std::vector<Suspect> all;
  for (const Role& role : graph.roles) {
    if (role.lanes.size() < 2) continue;
    std::map<int, Suspect> found;  // By lane, from the longest span that shows it.
    for (int steps = graph.step_count; steps == graph.step_count || steps >= kMinRecentSteps;
         steps /= 2) {
      for (const Suspect& suspect :
           Inquiry(mending, role, graph.step_count - steps, chances).FindSuspects()) {
        found.try_emplace(suspect.lane, suspect);
      }
    }
    if (found.empty()) continue;
    const std::map<int, Comparisons> lanes = CompareWithPeers(mending, role, 0);
    for (auto& [lane, suspect] : found) {
      suspect.from = OnsetOf(lanes.at(lane), suspect.excess_ns);
      all.push_back(suspect);
    }
  }
  std::ranges::stable_sort(all, std::greater(), &Suspect::excess_ns);
  return all;
}

}  // namespace planetrace::report
