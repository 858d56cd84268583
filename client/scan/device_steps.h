// A host that queues work and moves on has steps whose length says little: most are brief, and one
// waits for the GPU to catch up.
#pragma once

#include <vector>

#include "client/scan/profile.h"

namespace planetrace::report {

// When the GPU work of each of a process's steps ran.
class DeviceSteps {
 public:
  explicit DeviceSteps(size_t max_kept) : max_kept_(max_kept) {}

  // In the order of their starts.
  void Add(int64_t step_number, const Interval& work);

  // If the host is ever more than a step ahead, makes each step last until its GPU work ends, and
  // returns true. Steps whose work had not all run by the end of the capture are then cut.
  bool Retime(ProcessProfile& process, MemoryBudget& budget);

 private:
  std::vector<const Step*> WorkOf(const std::vector<Step>& steps);

  size_t max_kept_;
  std::vector<Step> work_;
};

}  // namespace planetrace::report
