// A process's steps, as an analysis gives them.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/analysis/durations.h"
#include "proto/analysis/interval.h"
#include "proto/analysis/step_origin.h"

namespace planetrace::analysis {

// A step with a number below this is taken to be from the start of its job.
inline constexpr int64_t kEarlySteps = 10;
// It takes this many steps to say what is usual.
inline constexpr int64_t kEnoughSteps = 5;

// Where the time of a step went, on the host. All are 0 in a recording that has no phases.
struct StepParts {
  // The phases on the step's own thread. No moment counts for two of them.
  int64_t loading_ps = 0;
  int64_t forward_ps = 0;
  int64_t backward_ps = 0;
  int64_t optimizer_ps = 0;
  // These happen during the phases or between them, so they overlap the four above and each other.
  int64_t gc_ps = 0;
  int64_t compilation_ps = 0;

  int64_t phases_ps() const { return loading_ps + forward_ps + backward_ps + optimizer_ps; }
  StepParts& operator+=(const StepParts& other) {
    loading_ps += other.loading_ps;
    forward_ps += other.forward_ps;
    backward_ps += other.backward_ps;
    optimizer_ps += other.optimizer_ps;
    gc_ps += other.gc_ps;
    compilation_ps += other.compilation_ps;
    return *this;
  }
  bool operator==(const StepParts&) const = default;
};

struct Step : Interval {
  int64_t number = 0;
  uint64_t thread = 0;  // Tells its thread from the others, within one analysis.
  // For how much of it one of the process's collectives was under way. What counts as a collective
  // depends on the other ranks, so this is filled in when they are compared.
  int64_t collective_ps = 0;
  StepParts parts;

  int64_t work_ps() const { return ps() - collective_ps; }
  // The time outside any phase. If the host runs ahead of its GPU, the phases are those that
  // launched the step's work, and may add up to more than the step.
  int64_t other_ps() const { return std::max<int64_t>(0, ps() - parts.phases_ps()); }
};

struct StepSummary {
  Durations step_times;         // Of all whole steps.
  std::vector<Step> steps;      // The earliest of them, by start.
  int64_t cut_step_ps = 0;      // The time in steps that are only partly recorded or selected.
  bool has_more_steps = false;  // Some did not fit into their list.

  // Only this many of `steps`, from the first, have their `parts`. It is less than all if the list
  // of phases filled up, and 0 if no phase or pause was recorded.
  size_t steps_with_parts = 0;
  // For how long a collective was under way in those steps, and in which phases that time fell.
  int64_t ps_in_collectives = 0;
  StepParts phases_in_collectives;

  StepOrigin step_origin = StepOrigin::kNone;
  bool steps_were_found = false;  // The job did not mark them.
  // Their numbers count from the start of the recording, not of the job, so ranks may differ.
  bool step_numbers_are_local = false;
  bool runs_ahead_of_gpu = false;  // Each step then ends when its GPU work does.
  bool first_step_is_start_up = false;
  bool exits_after_steps = false;  // The job's shutdown was recorded.
};

}  // namespace planetrace::analysis
