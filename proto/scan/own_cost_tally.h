// Two summaries of a long run of events, each in bounded memory. Both take the events' starts in
// order.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "proto/analysis/interval.h"

namespace planetrace::report {

// Says how many events began in any stretch of time. It keeps the start of every nth event, and
// doubles n whenever its list is full. An answer is off by less than 2n.
class EventTally {
 public:
  static constexpr size_t kMaxMarks = 1 << 16;

  void Add(int64_t start_ps) {
    if ((count_++ & (stride_ - 1)) == 0) Mark(start_ps);
    last_ps_ = start_ps;
  }
  uint64_t count() const { return count_; }
  double CountIn(const analysis::Interval& time) const {
    return CountBefore(time.end_ps) - CountBefore(time.start_ps);
  }

 private:
  void Mark(int64_t start_ps);
  double CountBefore(int64_t time_ps) const;

  std::vector<int64_t> marks_;  // The starts of events 0, stride_, 2 * stride_ and so on.
  uint64_t stride_ = 1;         // A power of two.
  uint64_t count_ = 0;
  int64_t last_ps_ = 0;
};

// A histogram of the time from each event's start to the next one's.
class EventSpacing {
 public:
  void Add(int64_t start_ps) {
    const uint64_t gap_ps = static_cast<uint64_t>(start_ps) - static_cast<uint64_t>(last_ps_);
    ++gaps_[std::min<uint64_t>(gap_ps / kBucketPs, gaps_.size() - 1)];
    last_ps_ = start_ps;
  }
  // At most about 8 us. Empty if there are too few events.
  std::optional<double> MedianPs() const;

 private:
  static constexpr uint64_t kBucketPs = 1 << 13;

  std::array<uint64_t, 1024> gaps_{};
  int64_t last_ps_ = 0;
};

}  // namespace planetrace::report
