#pragma once

#include "client/import/flight/flight_dump.h"

namespace planetrace {

// Leaves one entry for each event, and works out all that a dump says by itself: its rank, its
// times, and how far it has come in each group. Its entries are not needed to compare it after
// that.
void SummarizeFlightDump(FlightDump& dump);

}  // namespace planetrace
