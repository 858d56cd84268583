// Collectives, through an NCCL profiler plugin for interfaces v2 to v5 (NCCL 2.24 and later). It
// needs neither CUPTI nor any call to CUDA.
//
//   plugin.cc            the tables that NCCL loads, unless the job has its own (other_plugins.h)
//   activation_mask.h    which events NCCL is asked for
//   operations.h         from those events to records
//   open_collectives.h   when a collective has ended
//   missing_ends.h       the note for a capture that cannot tell
#pragma once

#include "tracer/agent/tracers.h"

namespace planetrace::agent {

extern const Tracer kNcclTracer;

}  // namespace planetrace::agent
