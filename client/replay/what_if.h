// The ways in which a part of a job is made ideal.
#pragma once

#include "absl/functional/function_ref.h"
#include "client/replay/job_graph.h"

namespace planetrace::report {

// The mean work at each place of a step, over some lanes or some of their steps.
class UsualWork {
 public:
  // Leaves out the stretches that touch a step for which `skips` holds.
  void Add(const Lane& lane, const Times& times, absl::FunctionRef<bool(const RankStep&)> skips);
  // NaN if nothing was added for that place.
  double NsAt(const Stretch& stretch) const;

 private:
  absl::flat_hash_map<Stretch::Place, std::pair<double, double>> sums_;  // With their counts.
};

// A role's steps, by their index. Those with gaps are left out.
std::vector<std::vector<const RankStep*>> StepsOfRole(const JobGraph& graph, const Role& role);

// Where in a step some work is taken from.
enum class Spread {
  kWhereLonger,  // The places that take longer than in the steps from which nothing is taken.
  kEvenly,
};

void TakeOutWork(const JobGraph& graph, absl::FunctionRef<double(const RankStep&)> ns_of,
                 Times& times, Spread spread = Spread::kWhereLonger);

// Gives every step of each role the role's mean work, place by place.
void EvenOutWork(const JobGraph& graph, Times& times);

// Multiplies the work of each role.
void ScaleRoles(const JobGraph& graph, std::span<const double> factors, Times& times);

}  // namespace planetrace::report
