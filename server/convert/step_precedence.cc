#include "server/convert/step_precedence.h"

#include "absl/algorithm/container.h"
#include "proto/xplane/training_stats.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {

bool StepPrecedence::Admit(abi::Track track, WideRecord& record) {
  if (track == abi::Track::kSteps) {
    const auto origin = absl::c_find_if(
        record.stats, [](const NamedStat& named) { return named.key == stat::kStepOrigin; });
    steps_stop_with_torch_ = origin == record.stats.end();
    const bool is_marker = !steps_stop_with_torch_ && origin->value.text == kMarkerOrigin;
    agent_passes_on_markers_ = agent_passes_on_markers_ || is_marker;
    return is_marker || !job_marks_steps();
  }
  if (track == abi::Track::kTorch && agent_passes_on_markers_) {
    // The training tracer has just written this very record_function range as a step.
    record.is_step = false;
    const auto marks_step = [](const NamedStat& named) {
      return named.key == stat::kStepNumber || named.key == stat::kIsRoot;
    };
    record.stats.erase(std::remove_if(record.stats.begin(), record.stats.end(), marks_step),
                       record.stats.end());
  } else {
    marks_need_ = {record.level, Selection::BitOf(track)};
  }
  return true;
}

void StepPrecedence::SetSelections(std::span<const Selection> selections) {
  const auto has_marks = [this](Selection one) { return one.Covers(*marks_need_); };
  if (marks_need_ && absl::c_none_of(selections, has_marks)) marks_need_.reset();
}

}  // namespace planetrace
