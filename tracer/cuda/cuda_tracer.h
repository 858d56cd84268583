#pragma once

#include "tracer/agent/tracers.h"

namespace planetrace::agent {

// Kernels, copies and CUDA calls, through CUPTI. It attaches only once the driver has called
// InitializeInjection: in a process without CUDA, CUPTI refuses or hangs.
extern const Tracer kCudaTracer;

// For a thread of the job that is about to use CUPTI itself. A running capture loses its GPU events
// from here on, and gives `reason`, which must outlive the call.
void GiveUpCupti(const char* reason);

}  // namespace planetrace::agent
