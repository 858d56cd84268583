#pragma once

#include "client/import/flight/flight_runs.h"
#include "client/import/imported_host.h"

namespace planetrace {

// Writes a dump's entries as the events that docs/collectives.md describes. The host is closed.
absl::StatusOr<ImportedHost> WriteFlightDump(const FlightDump& dump, const FlightEnding& ending,
                                             int32_t world_size);

}  // namespace planetrace
