#include "proto/analysis/step_origin.h"

#include "proto/xplane/training_stats.h"

namespace planetrace::analysis {
namespace {

struct OriginTexts {
  absl::string_view code;
  absl::string_view description;
};

OriginTexts TextsOf(StepOrigin origin) {
  switch (origin) {
    case StepOrigin::kNone:
      break;
    case StepOrigin::kMarker:
      return {kMarkerOrigin, "the job's own markers"};
    case StepOrigin::kOptimizer:
      return {kOptimizerOrigin, "the optimizer's calls"};
    case StepOrigin::kNumberedRange:
      return {kNumberedRangeOrigin, "ranges with a step's number in their names"};
    case StepOrigin::kJit:
      return {kJitOrigin, "the calls of a jitted function"};
    case StepOrigin::kLoading:
      return {"loading", "the data loader's batches"};
    case StepOrigin::kBackward:
      return {"backward", "the backward passes"};
    case StepOrigin::kCollective:
      return {"collective", "a collective that repeats"};
  }
  return {};
}

}  // namespace

absl::string_view CodeOf(StepOrigin origin) { return TextsOf(origin).code; }

absl::string_view DescriptionOf(StepOrigin origin) { return TextsOf(origin).description; }

}  // namespace planetrace::analysis
