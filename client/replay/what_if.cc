#include "client/replay/what_if.h"

namespace planetrace::report {
namespace {

void TakeOut(double ns, const std::vector<double>& usual_ns, std::span<double> work_ns) {
  // First from where there is more than usual. What is still owed then comes from everywhere.
  for (const bool only_excess : {true, false}) {
    if (only_excess && usual_ns.empty()) continue;
    const auto spare = [&](size_t i) {
      return std::max(0.0, work_ns[i] - (only_excess ? usual_ns[i] : 0));
    };
    double spare_ns = 0;
    for (size_t i = 0; i < work_ns.size(); ++i) spare_ns += spare(i);
    if (spare_ns <= 0) continue;
    const double share = std::min(1.0, ns / spare_ns);
    for (size_t i = 0; i < work_ns.size(); ++i) work_ns[i] -= share * spare(i);
    ns -= share * spare_ns;
  }
}

template <typename Visit>
void ForEachStep(const JobGraph& graph, const Role& role, Visit visit) {
  for (const int lane : role.lanes) {
    for (const RankStep& step : graph.lanes[lane].steps) visit(step);
  }
}

}  // namespace

void MeanSegments::Add(std::span<const double> work_ns) {
  Sums& sums = by_size_[work_ns.size()];
  sums.ns.resize(work_ns.size());
  for (size_t i = 0; i < work_ns.size(); ++i) sums.ns[i] += work_ns[i];
  ++sums.count;
}

std::vector<double> MeanSegments::OfSize(size_t size) const {
  const auto found = by_size_.find(size);
  if (found == by_size_.end()) return {};
  std::vector<double> means = found->second.ns;
  for (double& ns : means) ns /= found->second.count;
  return means;
}

std::vector<std::vector<const RankStep*>> StepsOfRole(const JobGraph& graph, const Role& role) {
  std::vector<std::vector<const RankStep*>> steps(graph.step_count);
  ForEachStep(graph, role, [&](const RankStep& step) {
    if (!step.has_gaps) steps[step.index].push_back(&step);
  });
  return steps;
}

void TakeOutWork(const JobGraph& graph, absl::FunctionRef<double(const RankStep&)> ns_of,
                 Times& times, Spread spread) {
  for (const Role& role : graph.roles) {
    MeanSegments usual;
    std::vector<std::pair<const RankStep*, double>> cuts;
    ForEachStep(graph, role, [&](const RankStep& step) {
      if (const double ns = ns_of(step); ns > 0) {
        cuts.emplace_back(&step, ns);
      } else if (spread == Spread::kWhereLonger) {
        usual.Add(times.WorkOf(step));
      }
    });
    for (const auto& [step, ns] : cuts)
      TakeOut(ns, usual.OfSize(step->segments), times.WorkOf(*step));
  }
}

void EvenOutWork(const JobGraph& graph, Times& times) {
  for (const Role& role : graph.roles) {
    MeanSegments means;
    ForEachStep(graph, role, [&](const RankStep& step) { means.Add(times.WorkOf(step)); });
    ForEachStep(graph, role, [&](const RankStep& step) {
      std::ranges::copy(means.OfSize(step.segments), times.WorkOf(step).begin());
    });
  }
}

void ScaleRoles(const JobGraph& graph, std::span<const double> factors, Times& times) {
  for (size_t i = 0; i < graph.roles.size(); ++i) {
    ForEachStep(graph, graph.roles[i], [&](const RankStep& step) {
      for (double& ns : times.WorkOf(step)) ns *= factors[i];
    });
  }
}

}  // namespace planetrace::report
