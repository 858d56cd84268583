// Finds out whether one iteration of a training loop shows as several steps.
//
// A tracer infers steps from an optimizer's calls, of which an iteration can have several: one
// batch may get several updates, and a model may have several optimizers. But an iteration loads a
// batch once, and usually runs its backward pass once. So if either happens in exactly every nth
// step, n steps are one iteration.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "proto/analysis/bursts.h"
#include "proto/analysis/earliest.h"
#include "proto/analysis/step.h"

namespace planetrace::analysis {

// An iteration is `period` steps, and the first one begins with the step at index `first`.
struct IterationPattern {
  size_t first = 0;
  size_t period = 1;
};

// Its events may be added in any order.
class IterationFinder {
 public:
  explicit IterationFinder(size_t max_steps);

  // A thread that prefetches says nothing about iterations. So a call that names its `thread`
  // counts only if the steps turn out to be on that thread.
  void AddLoaderCall(int64_t start_ps, std::optional<uint64_t> thread) {
    loader_calls_.Add({start_ps, thread});
  }
  void AddBackwardOp(int64_t start_ps) { backward_ops_.Add({start_ps, start_ps}); }

  // Call it once, with steps that are ordered by start.
  IterationPattern FindPattern(const std::vector<Step>& steps, uint64_t step_thread);

 private:
  using LoaderCall = std::pair<int64_t, std::optional<uint64_t>>;

  Earliest<LoaderCall, std::less<>> loader_calls_;
  Bursts backward_ops_;
};

// Makes one step of each iteration. Steps that are left over at either end count as cut.
void JoinIterations(const IterationPattern& pattern, StepSummary& summary, MemoryBudget& budget);

}  // namespace planetrace::analysis
