// Finds the processes that hold up the rest of their job.
#pragma once

#include <vector>

#include "client/diagnose/findings.h"
#include "client/scan/profile.h"

namespace planetrace::report {

// How late one process is. At each collective it is late by the gap between the median of the
// others' arrivals and its own.
struct Lateness {
  int process = 0;
  int64_t compared = 0;        // At how many collectives or steps.
  Durations gaps_when_last;    // Only the gaps that are larger than the error of the clocks.
  IntervalUnion late;          // While the others had arrived and it had not.
  IntervalUnion waiting;       // While it waited for the last to arrive.
  int64_t clock_bound_ps = 0;  // The widest that applied, or kUnknownBound.
  bool is_straggler = false;
};

// How the members of one job compare.
struct Stragglers {
  enum class Method { kNone, kCollectives, kSteps };

  Method method = Method::kNone;
  int64_t compared = 0;
  bool skips_first_step = false;
  int64_t span_ps = 0;              // The time that those collectives or steps cover.
  std::vector<Lateness> processes;  // Those that took part, latest first.
};

// An entry for each job.
std::vector<Stragglers> FindStragglers(const Profile& profile);

std::vector<Finding> FindingsOnRanks(const Profile& profile,
                                     const std::vector<Stragglers>& stragglers);

}  // namespace planetrace::report
