// Writes the events and stack samples that a default capture would have of one simulated rank.
#pragma once

#include "tests/bench/scoreboard/simulator/job.h"
#include "tests/bench/scoreboard/simulator/plan.h"
#include "tests/support/session_builder.h"

namespace planetrace::simulator {

// The part of a rank's life that is recorded, in the simulation's time.
struct Window {
  int64_t start_ns = 0;
  int64_t stop_ns = 0;
  int64_t host_start_ns = 0;  // What its host's clock read at the start.
  bool ends_by_exit = false;
};

// They go to the session's last process. Its main thread has the id `pid`.
void RecordEvents(const Plan& plan, const Job& job, int rank, int pid, const Window& window,
                  SessionBuilder& session);
void RecordSamples(const Plan& plan, const Job& job, int rank, int pid, const Window& window,
                   SessionBuilder& session);

}  // namespace planetrace::simulator
