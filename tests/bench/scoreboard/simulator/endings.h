// How a simulated job with a fatal fault comes to its end.
#pragma once

#include "tests/bench/scoreboard/simulator/recorder.h"

namespace planetrace::simulator {

// When any rank last started or ended anything.
int64_t StillSince(const Job& job);

// If the plan has a death, and that ends this rank, gives it its exit and stops its window there.
void EndIfDead(const Plan& plan, const Job& job, Window& window, v1::Process& process);

}  // namespace planetrace::simulator
