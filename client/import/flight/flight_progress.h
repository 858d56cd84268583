// Fills in what one dump leaves out, from the others of its run.
//
// A dump of only the open entries may have none, as that of a rank which entered nothing. All that
// it says is then in its statuses, and these name their groups only by a number, `pg_id`, that each
// process counts for itself as it makes its groups.
#pragma once

#include <span>

#include "client/import/flight/flight_dump.h"

namespace planetrace {

using FlightRun = std::span<FlightDump* const>;

// Gives each group its members, communicator and progress, and finds which kRetired entries failed
// or are open. Returns the job's world size, or 0 if no dump lists a group.
int32_t CompleteFlightGroups(FlightRun run);

}  // namespace planetrace
