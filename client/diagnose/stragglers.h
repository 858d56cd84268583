// Which processes hold up the rest.
#pragma once

#include <vector>

#include "client/diagnose/causes.h"
#include "client/scan/profile.h"

namespace planetrace::report {

// A process is late by as much as it arrives after the median of the others.
struct Lateness {
  int process = 0;
  int64_t compared = 0;
  Durations gaps_when_last;  // Those that the clocks can tell.
  IntervalUnion late;
  IntervalUnion waiting;       // For the last to arrive.
  int64_t clock_bound_ps = 0;  // The widest that applied, or kUnknownBound.
  bool is_straggler = false;
  std::vector<Cause> causes;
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

}  // namespace planetrace::report
