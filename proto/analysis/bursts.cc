#include "proto/analysis/bursts.h"

#include <tuple>
#include <utility>

namespace planetrace::analysis {
namespace {

constexpr int64_t kWidestClosedGapPs = 1'000'000'000'000;

}  // namespace

void Bursts::Begin(const Burst& burst) {
  if (overflowed_) return;
  bursts_.push_back(burst);
  // Twice the limit may pile up, so that each sort is paid for by many additions.
  if (bursts_.size() < 2 * max_bursts_) return;
  Sort();
  Merge();
  while (bursts_.size() > max_bursts_ && max_gap_ps_ < kWidestClosedGapPs) {
    max_gap_ps_ = std::max<int64_t>(2 * max_gap_ps_, 1);
    Merge();
  }
  if (bursts_.size() <= max_bursts_) return;
  overflowed_ = true;
  bursts_ = std::vector<Burst>();
}

void Bursts::Sort() {
  std::sort(bursts_.begin(), bursts_.end(), [](const Burst& a, const Burst& b) {
    return std::tie(a.key, a.start_ps) < std::tie(b.key, b.start_ps);
  });
}

void Bursts::Merge() {
  size_t count = 0;
  for (const Burst& burst : bursts_) {
    if (count > 0 && Continues(bursts_[count - 1], burst)) {
      bursts_[count - 1].end_ps = std::max(bursts_[count - 1].end_ps, burst.end_ps);
    } else {
      bursts_[count++] = burst;
    }
  }
  bursts_.resize(count);
}

std::optional<std::vector<Burst>> Bursts::Take() {
  if (overflowed_) return std::nullopt;
  Sort();
  Merge();
  return std::exchange(bursts_, {});
}

}  // namespace planetrace::analysis
