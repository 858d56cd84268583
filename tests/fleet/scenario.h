// The job that a fleet runs, and the moment at which clients find it.
//
// Every capture finds the job at the same moment, its present. The history leads up to it, and a
// live window goes on from it. So two captures of one fleet see the same steps.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "tests/bench/scoreboard/simulator/job.h"
#include "tests/fleet/options.h"

namespace planetrace::fleet {

struct Scenario {
  int host_count() const { return plan.ranks / simulator::kRanksPerHost; }

  simulator::Plan plan;
  std::string labels;  // The truth, as JSON.
  simulator::Job job;
  // In the simulation's time.
  int64_t history_start_ns = 0;
  int64_t present_ns = 0;
  int64_t end_ns = 0;
  int64_t step_ns = 0;  // The mean, before the present.
};

// Unless it is drawn, the job has tensor parallelism 4, two pipeline stages with four microbatches,
// and a replica for each host. With under 4 hosts it has tensor parallelism 2. One that hangs or
// dies has stood still for 40 s at its present.
absl::StatusOr<Scenario> Simulate(const Options& options);

}  // namespace planetrace::fleet
