// Measures how late each process comes to its collectives, for the `stragglers` view. Being late is
// no fault in itself: a rank may have been kept by another. The replay says who is to blame.
#pragma once

#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

// At each collective a process is late by the gap between the median of the others' arrivals and
// its own.
struct Lateness {
  int process = 0;
  int64_t compared = 0;      // At how many collectives or steps.
  Durations gaps_when_last;  // Only the gaps that are larger than the error of the clocks.
  IntervalUnion late;        // While the others had arrived and it had not.
  IntervalUnion waiting;     // While it waited for the last to arrive.
  bool is_straggler = false;
};

// How the members of one job compare.
struct Stragglers {
  enum class Method { kNone, kCollectives, kSteps };

  Method method = Method::kNone;
  int64_t compared = 0;
  bool skips_first_step = false;
  std::vector<Lateness> processes;  // Those that took part, latest first.
};

Stragglers MeasureLateness(const Profile& profile, const Job& job);

}  // namespace planetrace::report
