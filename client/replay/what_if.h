// The ways in which a part of a job is made ideal.
#pragma once

#include "absl/functional/function_ref.h"
#include "client/replay/job_graph.h"

namespace planetrace::report {

// The mean work in each segment, over steps that have as many segments.
class MeanSegments {
 public:
  void Add(std::span<const double> work_ns);
  // Empty if no step had that many.
  std::vector<double> OfSize(size_t size) const;

 private:
  struct Sums {
    std::vector<double> ns;
    double count = 0;
  };

  absl::flat_hash_map<size_t, Sums> by_size_;
};

// A role's steps, by their index. Those with gaps are left out.
std::vector<std::vector<const RankStep*>> StepsOfRole(const JobGraph& graph, const Role& role);

// Where in a step some work is taken from.
enum class Spread {
  kWhereLonger,  // The segments that are longer than in the steps from which nothing is taken.
  kEvenly,
};

void TakeOutWork(const JobGraph& graph, absl::FunctionRef<double(const RankStep&)> ns_of,
                 Times& times, Spread spread = Spread::kWhereLonger);

// Gives every step of each role the role's mean work, segment by segment.
void EvenOutWork(const JobGraph& graph, Times& times);

// Multiplies the work of each role.
void ScaleRoles(const JobGraph& graph, std::span<const double> factors, Times& times);

}  // namespace planetrace::report
