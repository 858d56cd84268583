#include "server/capture/step_status.h"

#include "absl/algorithm/container.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {

void StepStatus::SeeOpenEvents(uint32_t process_id, const Chunk& open) {
  const auto is_step = [&](const Row& row) {
    return open.FindStat(row, stat::kStepNumber).has_value();
  };
  if (absl::c_none_of(open.runs, [&](const Run& run) { return absl::c_any_of(run.rows, is_step); }))
    return;
  const absl::MutexLock lock(&mutex_);
  stepping_.insert(process_id);
}

void StepStatus::CountSteps(uint32_t process_id, const Chunk& chunk) {
  for (const Run& run : chunk.runs) {
    const LineKind kind = run.line.kind;
    if (kind != LineKind::kSteps && kind != LineKind::kScopes && kind != LineKind::kNvtx) continue;
    const auto count = absl::c_count_if(run.rows, [&](const Row& row) {
      return chunk.FindStat(row, stat::kStepNumber) && !chunk.FindStat(row, stat::kCut);
    });
    if (count == 0) continue;
    const absl::MutexLock lock(&mutex_);
    ended_[{process_id, kind}] += count;
  }
}

void StepStatus::NoteFinished(uint32_t process_id) {
  const absl::MutexLock lock(&mutex_);
  finished_.insert(process_id);
}

void StepStatus::AddTo(v1::CaptureReport& report) const {
  const absl::MutexLock lock(&mutex_);
  report.mutable_stepping_processes()->Add(stepping_.begin(), stepping_.end());
  report.mutable_finished_processes()->Add(finished_.begin(), finished_.end());
  for (const auto& [key, count] : ended_) {
    uint32_t& steps = (*report.mutable_ended_steps())[key.first];
    steps = std::max(steps, count);
  }
}

}  // namespace planetrace
