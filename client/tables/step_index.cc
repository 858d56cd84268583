#include "client/tables/step_index.h"

#include <algorithm>

namespace planetrace::tables {

void StepIndex::Cursor::Seek(int64_t time_ps) {
  const auto next = std::partition_point(steps_.begin(), steps_.end(),
                                         [&](auto& step) { return step.start_ps <= time_ps; });
  valid_ = {time_ps, next == steps_.end() ? INT64_MAX : next->start_ps};
  number_.reset();
  if (next == steps_.begin() || next[-1].end_ps <= time_ps) return;
  valid_.end_ps = std::min(valid_.end_ps, next[-1].end_ps);
  number_ = next[-1].number;
}

StepIndex::StepIndex(std::vector<analysis::Step> steps) : all_(std::move(steps)) {
  const auto overlap = [](auto& step, auto& next) { return next.start_ps < step.end_ps; };
  if (std::adjacent_find(all_.begin(), all_.end(), overlap) == all_.end()) return;
  for (const analysis::Step& step : all_) by_thread_[step.thread].push_back(step);
}

StepIndex::Cursor StepIndex::OfThread(uint64_t thread) const {
  const auto own = by_thread_.find(thread);
  return Cursor(own == by_thread_.end() ? all_ : own->second);
}

}  // namespace planetrace::tables
