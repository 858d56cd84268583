#pragma once

#include <cstdint>
#include <vector>

namespace planetrace::report {

// What planetrace's own tracers cost one process.
struct OwnCost {
  // By how much they stretched its work in each of its steps. Empty if they cost nothing to speak
  // of.
  std::vector<int64_t> step_ps;
  int64_t loading_ps = 0;  // The part of their sum that shows as a wait for the loader.
};

}  // namespace planetrace::report
