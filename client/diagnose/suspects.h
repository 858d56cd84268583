// Finds the ranks that work longer than their peers by more than the job's own noise.
#pragma once

#include <vector>

#include "client/diagnose/mending.h"

namespace planetrace::report {

struct Suspect {
  int lane = 0;
  int from = 0;          // The index of the step from which on it is slow.
  double excess_ns = 0;  // Its usual work in a step, beyond the median of its peers'.
};

// The slowest comes first.
std::vector<Suspect> FindSuspects(const Mending& mending);

// A rank's place among its peers in one step. The one that worked longest is first.
struct Placing {
  int place = 1;
  int among = 1;
};

// An upper bound on the chance of placings this high, if in each step any order is equally likely.
double ChanceOfPlacings(std::span<const Placing> placings);

}  // namespace planetrace::report
