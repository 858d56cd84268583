#pragma once

#include "server/convert/timeline.h"
#include "server/recording/machine_clock.h"

namespace planetrace {

// The counter if it runs at one rate and in step on all cores, else the monotonic clock.
abi::ClockKind BestClockKind();

// Ties the agents' ticks to the machine's clock. Takes about 20 ms.
CaptureClock CalibrateClock(const MachineClock& machine, abi::ClockKind kind);

}  // namespace planetrace
