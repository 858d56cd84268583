// Works out how much of each step went into each phase, garbage collection and compilation.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/analysis/collective.h"
#include "proto/analysis/step.h"

namespace planetrace::analysis {

// An event of a kPhases or kPauses line.
struct StepActivity : Interval {
  enum class Kind : uint8_t { kLoading, kForward, kBackward, kOptimizer, kGc, kCompilation };
  // Empty for a name that this release does not know.
  static std::optional<Kind> KindOf(absl::string_view name);

  bool is_phase() const { return kind < Kind::kGc; }

  uint64_t thread = 0;
  int64_t count = -1;    // Of a phase: stat::kPhaseCount, if it has that.
  int64_t brief_ps = 0;  // Of a collection: the brief ones before it, which have no events.
  Kind kind = Kind::kLoading;
  // Whether its true start and end were recorded, and are selected.
  bool has_start = true;
  bool has_end = true;
};

// By start, and an outer one before an inner one.
struct ActivityBefore {
  bool operator()(const StepActivity& a, const StepActivity& b) const {
    return std::tie(a.start_ps, b.end_ps, a.thread, a.kind) <
           std::tie(b.start_ps, a.end_ps, b.thread, b.kind);
  }
};

// Fills in the `parts` of the steps. Both lists must be in the order of their starts.
void MeasureStepParts(const std::vector<StepActivity>& activities, std::span<Step> steps);

// Fills in `ps_in_collectives` and `phases_in_collectives`. All lists must be in the order of their
// starts.
void MeasurePhasesInCollectives(const std::vector<StepActivity>& activities,
                                std::span<const Collective> collectives, StepSummary& summary);

}  // namespace planetrace::analysis
