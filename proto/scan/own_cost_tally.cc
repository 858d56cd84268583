#include "proto/scan/own_cost_tally.h"

#include <numeric>

namespace planetrace::report {

void EventTally::Mark(int64_t start_ps) {
  if (marks_.size() == kMaxMarks) {
    for (size_t i = 0; i < kMaxMarks / 2; ++i) marks_[i] = marks_[2 * i];
    marks_.resize(kMaxMarks / 2);
    stride_ *= 2;
  }
  // Starts go backwards only in a damaged session, or where a history's part ends.
  marks_.push_back(marks_.empty() ? start_ps : std::max(start_ps, marks_.back()));
}

double EventTally::CountBefore(int64_t time_ps) const {
  const auto next = std::lower_bound(marks_.begin(), marks_.end(), time_ps);
  if (next == marks_.begin()) return 0;
  const bool is_last = next == marks_.end();
  if (is_last && time_ps > last_ps_) return static_cast<double>(count_);
  // The events between two marks are taken to be evenly spread.
  const uint64_t known = static_cast<uint64_t>(next - marks_.begin() - 1) * stride_ + 1;
  const uint64_t between = is_last ? count_ - known : stride_ - 1;
  const auto from_ps = static_cast<double>(next[-1]);
  const double span_ps = static_cast<double>(is_last ? last_ps_ : *next) - from_ps;
  const double part = (static_cast<double>(time_ps) - from_ps) / std::max(span_ps, 1.0);
  return static_cast<double>(known) + part * static_cast<double>(between);
}

std::optional<double> EventSpacing::MedianPs() const {
  constexpr uint64_t kEnoughGaps = 1000;
  // The first bucket has the calls that were open when the window began, which share one start.
  const uint64_t all = std::accumulate(gaps_.begin() + 1, gaps_.end(), uint64_t{0});
  if (all < kEnoughGaps) return std::nullopt;
  size_t bucket = 1;
  for (uint64_t seen = gaps_[1]; seen < all / 2;) seen += gaps_[++bucket];
  return (static_cast<double>(bucket) + 0.5) * kBucketPs;
}

}  // namespace planetrace::report
