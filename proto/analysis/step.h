// A process's steps, as an analysis gives them.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/analysis/durations.h"
#include "proto/analysis/interval.h"

namespace planetrace::analysis {

// A step with a number below this is taken to be from the start of its job.
inline constexpr int64_t kEarlySteps = 10;
// It takes this many steps to say what is usual.
inline constexpr int64_t kEnoughSteps = 5;

struct Step : Interval {
  int64_t number = 0;
  // For how much of it one of the process's collectives was under way. What counts as a collective
  // depends on the other ranks, so this is filled in when they are compared.
  int64_t collective_ps = 0;

  int64_t work_ps() const { return ps() - collective_ps; }
};

struct StepSummary {
  Durations step_times;         // Of all whole steps.
  std::vector<Step> steps;      // The earliest of them, by start.
  int64_t cut_step_ps = 0;      // The time in steps that are only partly recorded or selected.
  bool has_more_steps = false;  // Some did not fit into their list.

  // The job did not mark them: a tracer inferred them from the optimizer's calls. Their numbers
  // then count from the start of the recording, and may differ between ranks.
  bool steps_were_found = false;
  bool runs_ahead_of_gpu = false;  // Each step then ends when its GPU work does.
  bool first_step_is_start_up = false;
  bool exits_after_steps = false;  // The job's shutdown was recorded.
};

}  // namespace planetrace::analysis
