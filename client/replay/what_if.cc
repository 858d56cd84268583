#include "client/replay/what_if.h"

#include <cmath>

namespace planetrace::report {
namespace {

// Takes up to `ns` out of `work_ns`, in proportion to `spare_ns`. Returns what is still owed.
double TakeOut(double ns, std::span<const double> spare_ns, std::span<double> work_ns) {
  double sum_ns = 0;
  for (const double spare : spare_ns) sum_ns += spare;
  if (sum_ns <= 0) return ns;
  const double share = std::min(1.0, ns / sum_ns);
  for (size_t i = 0; i < work_ns.size(); ++i) work_ns[i] -= share * spare_ns[i];
  return ns - share * sum_ns;
}

// Sets how much of each of the lane's segments is beyond the usual.
void MeasureExcess(const Lane& lane, const UsualWork& usual, const Times& times, Times& excess) {
  for (const Stretch& stretch : lane.stretches) {
    const double own_ns = times.TotalOf(stretch);
    const double beyond_ns = own_ns - usual.NsAt(stretch);
    if (!(beyond_ns > 0)) continue;
    // A stretch that a step's end cuts in two may have its excess on either side.
    for (int i = stretch.first_segment; i < stretch.first_segment + stretch.segments; ++i) {
      excess.work_ns[i] = std::min(times.work_ns[i], beyond_ns);
    }
  }
}

}  // namespace

void UsualWork::Add(const Lane& lane, const Times& times,
                    absl::FunctionRef<bool(const RankStep&)> skips) {
  auto step = lane.steps.begin();
  for (const Stretch& stretch : lane.stretches) {
    while (step + 1 != lane.steps.end() && (step + 1)->first_segment <= stretch.first_segment)
      ++step;
    bool is_skipped = false;
    for (auto at = step;
         at != lane.steps.end() && at->first_segment < stretch.first_segment + stretch.segments;
         ++at) {
      is_skipped = is_skipped || skips(*at);
    }
    if (is_skipped) continue;
    auto& [sum_ns, count] = sums_[stretch.place];
    sum_ns += times.TotalOf(stretch);
    ++count;
  }
}

double UsualWork::NsAt(const Stretch& stretch) const {
  const auto found = sums_.find(stretch.place);
  return found == sums_.end() ? NAN : found->second.first / found->second.second;
}

std::vector<std::vector<const RankStep*>> StepsOfRole(const JobGraph& graph, const Role& role) {
  std::vector<std::vector<const RankStep*>> steps(graph.step_count);
  for (const int lane : role.lanes) {
    for (const RankStep& step : graph.lanes[lane].steps) {
      if (!step.has_gaps) steps[step.index].push_back(&step);
    }
  }
  return steps;
}

void TakeOutWork(const JobGraph& graph, absl::FunctionRef<double(const RankStep&)> ns_of,
                 Times& times, Spread spread) {
  const auto is_cut = [&](const RankStep& step) { return ns_of(step) > 0; };
  Times excess{.work_ns = std::vector<double>(times.work_ns.size())};
  for (const Role& role : graph.roles) {
    const auto has_cuts = [&](int lane) {
      return std::ranges::any_of(graph.lanes[lane].steps, is_cut);
    };
    if (std::ranges::none_of(role.lanes, has_cuts)) continue;
    UsualWork usual;
    if (spread == Spread::kWhereLonger) {
      for (const int lane : role.lanes) usual.Add(graph.lanes[lane], times, is_cut);
    }
    for (const int lane : role.lanes) {
      if (!has_cuts(lane)) continue;
      MeasureExcess(graph.lanes[lane], usual, times, excess);
      for (const RankStep& step : graph.lanes[lane].steps) {
        const std::span<double> work_ns = times.WorkOf(step);
        if (is_cut(step))
          TakeOut(TakeOut(ns_of(step), excess.WorkOf(step), work_ns), work_ns, work_ns);
      }
    }
  }
}

void EvenOutWork(const JobGraph& graph, Times& times) {
  for (const Role& role : graph.roles) {
    UsualWork usual;
    for (const int lane : role.lanes) {
      usual.Add(graph.lanes[lane], times, [](const RankStep& step) { return step.has_gaps; });
    }
    for (const int lane : role.lanes) {
      for (const Stretch& stretch : graph.lanes[lane].stretches) {
        const double own_ns = times.TotalOf(stretch);
        const double usual_ns = usual.NsAt(stretch);
        if (std::isnan(usual_ns)) continue;
        for (double& ns : times.WorkOf(stretch))
          ns = usual_ns * (own_ns > 0 ? ns / own_ns : 1.0 / stretch.segments);
      }
    }
  }
}

void ScaleRoles(const JobGraph& graph, std::span<const double> factors, Times& times) {
  for (const Lane& lane : graph.lanes) {
    for (const RankStep& step : lane.steps) {
      for (double& ns : times.WorkOf(step)) ns *= factors[lane.role];
    }
  }
}

}  // namespace planetrace::report
