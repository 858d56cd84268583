#pragma once

#include "tracer/agent/tracers.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// Samples this process's own threads, with tracer/stacks/sampler.h.
extern const Tracer kSampleTracer;

}  // namespace planetrace::agent

#pragma GCC visibility pop
