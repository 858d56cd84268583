// Times steps by the GPU work that they launched.
//
// A host that queues work and moves on has steps whose length says little: most are brief, and one
// waits for the GPU to catch up.
#pragma once

#include <vector>

#include "proto/analysis/bursts.h"
#include "proto/analysis/step.h"

namespace planetrace::analysis {

class DeviceSteps {
 public:
  explicit DeviceSteps(size_t max_steps);

  // A kernel or copy that the step of that number launched. They may come in any order.
  void Add(int64_t step_number, const Interval& work) { work_.Add(work, step_number); }

  // If the host is ever more than a step ahead, makes each step last until its GPU work ends. Steps
  // whose work had not all run by the end of the recording then count as cut. Call it once.
  void Retime(StepSummary& summary, MemoryBudget& budget);

 private:
  Bursts work_;
};

}  // namespace planetrace::analysis
