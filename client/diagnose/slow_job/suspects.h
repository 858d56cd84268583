// Finds the ranks that work longer than their peers by more than the job's own noise.
#pragma once

#include <vector>

#include "client/diagnose/slow_job/mending.h"

namespace planetrace::report {

struct Suspect {
  int lane = 0;
  int from = 0;          // The index of the step from which on it is slow.
  double excess_ns = 0;  // Its usual work in a step, beyond the median of its peers'.
};

// The slowest comes first.
std::vector<Suspect> FindSuspects(const Mending& mending);

}  // namespace planetrace::report
