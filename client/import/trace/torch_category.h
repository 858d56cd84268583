// What an event of a trace is, by its category and, where that is not enough, its other fields.
#pragma once

#include "client/import/trace/trace_json.h"

namespace planetrace {

enum class TraceCategory {
  kUnknown,  // A scope, unless the name of its pid says that it ran on a device.
  kOp,
  kPython,
  kApi,
  kRange,
  kMemory,
  kCollective,  // From when NCCL queued it until it ended, which is no work of the host's.
  kDistributedCollective,
  kPhase,
  kPause,
  kFault,
  kStackSample,
  kAllocation,  // PyTorch's "[memory]".
  kOverhead,
  kProfilerMark,  // The profiler's own span, and the instants at its ends.
  // These are on a device.
  kKernel,
  kCopy,
  kMemset,
  kWait,
  kDeviceRange,
  kLegacyDeviceOp,  // An operator's time on the GPU, from the profiler before Kineto.
};

TraceCategory CategoryOfTraceEvent(const JsonRecord& record);

}  // namespace planetrace
