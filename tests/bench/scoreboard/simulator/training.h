// The training loop that each rank of a simulated job runs, with the plan's faults in it.
#pragma once

#include "tests/bench/scoreboard/simulator/job.h"
#include "tests/bench/scoreboard/simulator/plan.h"

namespace planetrace::simulator {

// Returns the job with all its times.
Job Simulate(const Plan& plan);

}  // namespace planetrace::simulator
