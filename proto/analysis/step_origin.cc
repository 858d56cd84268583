#include "proto/analysis/step_origin.h"

#include "proto/xplane/training_stats.h"

namespace planetrace::analysis {

absl::string_view CodeOf(StepOrigin origin) {
  switch (origin) {
    case StepOrigin::kNone:
      break;
    case StepOrigin::kMarker:
      return kMarkerOrigin;
    case StepOrigin::kOptimizer:
      return kOptimizerOrigin;
    case StepOrigin::kNumberedRange:
      return kNumberedRangeOrigin;
    case StepOrigin::kJit:
      return kJitOrigin;
    case StepOrigin::kLoading:
      return "loading";
    case StepOrigin::kBackward:
      return "backward";
    case StepOrigin::kCollective:
      return "collective";
  }
  return {};
}

}  // namespace planetrace::analysis
