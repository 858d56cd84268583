#pragma once

#include "server/recording/machine_clock.h"

namespace planetrace {

// All of planetraced: serves until SIGTERM or SIGINT, and returns the exit code.
int RunDaemon(int argc, char** argv, const MachineClock& clock);

}  // namespace planetrace
