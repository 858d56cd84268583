#include "proto/analysis/durations.h"

#include <cmath>
#include <utility>

namespace planetrace::analysis {
namespace {

constexpr size_t kMaxExactValues = 512;
constexpr size_t kMaxBuckets = 4096;  // Every duration there is, at full precision.
constexpr size_t kCellsWhenShort = 32;

}  // namespace

size_t Durations::MaxCells(size_t with_budget, const MemoryBudget& budget) const {
  return budget.bytes > 0 ? with_budget : std::max(kCellsWhenShort, cells_.capacity());
}

void Durations::Grow(int64_t ps, MemoryBudget& budget) {
  Count(ps);
  const size_t cells_before = cells_.capacity();
  if (bucket_count_ == 0 && cells_.size() < MaxCells(kMaxExactValues, budget)) {
    cells_.push_back(ps);
  } else {
    Rebucket(MaxCells(kMaxBuckets, budget), shift_);
    ++cells_[BucketOf(ps) - first_bucket_];
  }
  budget.bytes -= static_cast<int64_t>((cells_.capacity() - cells_before) * sizeof(int64_t));
}

void Durations::Merge(const Durations& other, MemoryBudget& budget) {
  if (other.bucket_count_ == 0) {
    for (const int64_t ps : other.cells_) Add(ps, budget);
    return;
  }
  count_ += other.count_;
  total_ps_ += other.total_ps_;
  min_ps_ = std::min(min_ps_, other.min_ps_);
  max_ps_ = std::max(max_ps_, other.max_ps_);
  const size_t cells_before = cells_.capacity();
  Rebucket(MaxCells(kMaxBuckets, budget), other.shift_);
  for (size_t i = 0; i < other.cells_.size(); ++i) {
    cells_[((other.first_bucket_ + i) >> (shift_ - other.shift_)) - first_bucket_] +=
        other.cells_[i];
  }
  budget.bytes -= static_cast<int64_t>((cells_.capacity() - cells_before) * sizeof(int64_t));
}

void Durations::Rebucket(size_t max_cells, uint8_t min_shift) {
  const int old_shift = std::exchange(shift_, std::max(shift_, min_shift));
  while (BucketOf(max_ps_) - BucketOf(min_ps_) >= max_cells) ++shift_;
  const uint32_t first = BucketOf(min_ps_);
  std::vector<int64_t> buckets(BucketOf(max_ps_) - first + 1);
  for (size_t i = 0; i < cells_.size(); ++i) {
    if (bucket_count_ == 0) {
      ++buckets[BucketOf(cells_[i]) - first];
    } else {
      buckets[((first_bucket_ + i) >> (shift_ - old_shift)) - first] += cells_[i];
    }
  }
  cells_ = std::move(buckets);
  first_bucket_ = first;
  bucket_count_ = cells_.size();
}

double Durations::mean_ns() const {
  return count_ == 0 ? NAN : total_ns() / static_cast<double>(count_);
}

double Durations::max_ns() const { return count_ == 0 ? NAN : ToNs(max_ps_); }

double Durations::PercentileNs(int percent) const {
  if (count_ == 0) return NAN;
  int64_t below = (count_ * percent + 99) / 100 - 1;
  if (bucket_count_ == 0) {
    std::vector<int64_t> values = cells_;
    std::nth_element(values.begin(), values.begin() + below, values.end());
    return ToNs(values[below]);
  }
  uint64_t at = 0;
  while ((below -= cells_[at]) >= 0) ++at;
  const auto middle = std::bit_cast<double>((2 * (first_bucket_ + at) + 1) << (shift_ - 1));
  return std::clamp(std::round(middle - 1) / 1000, ToNs(min_ps_), ToNs(max_ps_));
}

double Median(std::vector<double> values) {
  if (values.empty()) return 0;
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace planetrace::analysis
