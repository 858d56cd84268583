// `--torch`: PyTorch's operators and record_function ranges, on every thread.
#pragma once

#include "tracer/agent/tracers.h"

namespace planetrace::agent {

extern const Tracer kTorchTracer;

}  // namespace planetrace::agent
