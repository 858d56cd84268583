#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"
#include "proto/xplane/chunk.h"

namespace planetrace::analysis {

// What the events of a line mean to an analysis.
enum class LineRole : uint8_t {
  kIgnored,
  kOverhead,      // A profiler's own work, which is not the job's time.
  kFrames,        // Python calls.
  kScopes,        // Scopes, operators and runtime calls of one thread. They nest.
  kImportedHost,  // The same from another tool's XPlane, where Python calls are mixed in.
  kSteps,         // Steps that a tracer or an importer found.
  kPhases,        // The parts of steps, such as loading. They nest.
  kPauses,        // Garbage collections and compilations.
  kRanges,        // Host events that need not nest.
  kCollectives,   // What NCCL's profiler plugin reported, or the tracer of torch.distributed.
  kDevice,        // Kernels and copies.
};

LineRole RoleOfLine(absl::string_view plane_name, const LineInfo& line);

bool IsDevicePlaneName(absl::string_view plane_name);

}  // namespace planetrace::analysis
