// Where a process's steps came from.
#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"

namespace planetrace::analysis {

enum class StepOrigin : uint8_t {
  kNone,
  kMarker,         // The job marked them, with their numbers.
  kOptimizer,      // Calls of a PyTorch optimizer's step().
  kNumberedRange,  // Ranges with names like "step 12".
  kJit,            // Calls of a function that JAX has compiled.
  // These are found only where nothing else gives steps: see repeats.h.
  kLoading,
  kBackward,
  kCollective,
};

// For JSON: "marker", "optimizer", "numbered_range", "jit", "loading", "backward" or "collective".
absl::string_view CodeOf(StepOrigin origin);

}  // namespace planetrace::analysis
