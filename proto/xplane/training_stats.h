// The stats of steps, phases and pauses, beyond those of vocabulary.h. docs/steps.md explains them.
#pragma once

#include "absl/strings/string_view.h"

namespace planetrace {
namespace stat {

// On a kSteps line: what told the agent of the step. An agent of the first release writes none.
inline constexpr absl::string_view kStepOrigin = "origin";
// On a step whose number does not count from the job's start, since the agent came later.
inline constexpr absl::string_view kCountedFrom = "counted_from";
// On a phase: how many of its name the thread had begun before, since the job's start.
inline constexpr absl::string_view kPhaseCount = "count";
// On a garbage collection: the time in brief ones since the last that has an event of its own.
inline constexpr absl::string_view kBriefCollectionsNs = "brief_ns";

}  // namespace stat

// The values of stat::kStepOrigin.
inline constexpr absl::string_view kMarkerOrigin = "marker";
inline constexpr absl::string_view kOptimizerOrigin = "optimizer";
inline constexpr absl::string_view kNumberedRangeOrigin = "numbered_range";
inline constexpr absl::string_view kJitOrigin = "jit";

}  // namespace planetrace
