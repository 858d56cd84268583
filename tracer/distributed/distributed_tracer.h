// The collectives, sends and receives of torch.distributed on gloo, in every default capture.
//
//   python_groups.h   learns of each process group as the job makes it
//   groups.h          keeps them, for NCCL's plugin too
//   c10d.h            hears of each call, through redirect.h
//   open_works.h      follows it to its end, and writes its records
#pragma once

#include "tracer/agent/tracers.h"

namespace planetrace::agent {

extern const Tracer kDistributedTracer;

}  // namespace planetrace::agent
