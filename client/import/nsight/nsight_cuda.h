#pragma once

#include "client/import/nsight/nsight_trace.h"

namespace planetrace {

// Stages an export's calls to CUDA and its libraries, and its kernels, copies, memsets and graphs.
absl::Status StageNsightCuda(NsightTrace& trace);

// Stages the profiler's own work in the processes that have other events, so it comes last.
absl::Status StageNsightOverhead(NsightTrace& trace);

}  // namespace planetrace
