#pragma once

#include "tracer/agent/tracers.h"

namespace planetrace::agent {

// For `planetrace doctor`: which CUPTI a capture would use, and what stands in its way. It neither
// loads CUPTI nor calls it.
void InspectCupti(Findings& findings);

}  // namespace planetrace::agent
