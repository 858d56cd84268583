// Sorts dumps into runs of a job, and works out when each run's dumps were written.
//
// A dump has no time of its own, and every busy job has open entries. So whether those have been
// open for a millisecond or for ten minutes, which is all that tells a hang, has to be inferred:
//
//   1. If one rank has finished a collective that another has not entered, the job ran on between
//      the two dumps. It is no hang, unless an entry timed out.
//   2. A dump was written at the time of its file, if that lies between its last entry and the
//      timeout of its open ones. A later time is that of a copy.
//   3. If most dumps have no such time, they were written at the timeout, as PyTorch does itself.
//   4. If no rank had been still for a second, and for twice the job's usual pause, it is no hang.
#pragma once

#include <optional>
#include <vector>

#include "client/import/flight/flight_progress.h"

namespace planetrace {

// The dumps of each run are in the order of their ranks.
std::vector<std::vector<FlightDump*>> DivideFlightRuns(FlightRun dumps);

struct FlightEnding {
  int64_t start_ns = 0;
  int64_t stop_ns = 0;
  bool stands_still = false;  // Its open entries have been waited for until `stop_ns`.
  std::string note;           // What that rests on, if the user should know.
};

// Follows CompleteFlightGroups.
FlightEnding EndingOfFlightRun(FlightRun run);

}  // namespace planetrace
