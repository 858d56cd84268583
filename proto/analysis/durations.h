#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "absl/numeric/int128.h"

namespace planetrace::analysis {

// Sums over threads and ranks outgrow 64 bits of picoseconds.
using SumPs = absl::int128;

inline double ToNs(SumPs ps) { return static_cast<double>(ps) / 1000; }

// The memory that many Durations may take together. Once it is spent, they make their histograms
// coarser rather than larger.
struct MemoryBudget {
  int64_t bytes = 24 << 20;
};

// The count, sum and percentiles of some durations. Percentiles are exact for the first few hundred
// values, and then come from a histogram whose buckets are within 1% of their middle.
class Durations {
 public:
  void Add(int64_t ps, MemoryBudget& budget) {
    if (int64_t* bucket = FindBucket(ps)) {
      AddTo(*bucket, ps);
    } else {
      Grow(ps, budget);
    }
  }

  void Merge(const Durations& other, MemoryBudget& budget);

  // These two do what Add does, for a caller that looks up many buckets before it writes to any.
  // FindBucket returns null if the bucket does not exist yet, and the caller must then use Add. A
  // bucket is valid until the next Add.
  int64_t* FindBucket(int64_t ps) {
    const uint32_t at = BucketOf(ps) - first_bucket_;
    return at < bucket_count_ ? &cells_[at] : nullptr;
  }
  void AddTo(int64_t& bucket, int64_t ps) {
    ++bucket;
    Count(ps);
  }

  int64_t count() const { return count_; }
  double total_ns() const { return ToNs(total_ps_); }
  // These are NaN while there are no values.
  double mean_ns() const;
  double max_ns() const;
  double PercentileNs(int percent) const;  // By nearest rank.

 private:
  // The exponent and the first mantissa bits of a positive double grow as its logarithm does, so
  // they can serve as the number of its bucket.
  uint32_t BucketOf(int64_t ps) const {
    return std::bit_cast<uint64_t>(static_cast<double>(ps + 1)) >> shift_;
  }
  void Count(int64_t ps) {
    ++count_;
    total_ps_ += ps;
    min_ps_ = std::min(min_ps_, ps);
    max_ps_ = std::max(max_ps_, ps);
  }
  void Grow(int64_t ps, MemoryBudget& budget);
  size_t MaxCells(size_t with_budget, const MemoryBudget& budget) const;
  void Rebucket(size_t max_cells, uint8_t min_shift);

  SumPs total_ps_ = 0;
  int64_t count_ = 0;
  int64_t min_ps_ = INT64_MAX;
  int64_t max_ps_ = 0;
  uint32_t first_bucket_ = 0;
  uint16_t bucket_count_ = 0;  // While it is 0, the cells are the values themselves.
  uint8_t shift_ = 46;         // 64 buckets to a doubling.
  std::vector<int64_t> cells_;
};

// The middle value, or the mean of the two in the middle; 0 of none.
double Median(std::vector<double> values);

}  // namespace planetrace::analysis
