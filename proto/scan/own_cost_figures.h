#pragma once

#include <cstdint>
#include <vector>

#include "proto/analysis/interval.h"

namespace planetrace::report {

// What planetrace's own tracers cost one process. own_cost.h says how that is estimated.
struct OwnCost {
  // By how much they stretched its work in each of its steps. Empty if they cost nothing to speak
  // of.
  std::vector<int64_t> step_ps;
  int64_t loading_ps = 0;  // Our part of the time that it waits for batches in training.

  // The rest is what the two above are made from.

  analysis::Interval traced;  // The selected time in which the tracers ran.
  int64_t driver_ps = 0;      // Their cost in that time to the threads that drive the job,
  int64_t background_ps = 0;  // and to the Python code of all others.
  bool has_calls = false;     // From --python.
  bool has_operators = false;
  bool slows_bytecode = false;  // Its interpreter runs slower even where it makes no call.
};

}  // namespace planetrace::report
