#pragma once

#include <algorithm>
#include <cstdint>

namespace planetrace::analysis {

// A stretch of a timeline (see proto/xplane/time_base.h).
struct Interval {
  int64_t start_ps = 0;
  int64_t end_ps = 0;

  int64_t ps() const { return end_ps - start_ps; }
  int64_t OverlapPs(int64_t other_start_ps, int64_t other_end_ps) const {
    return std::max<int64_t>(0,
                             std::min(end_ps, other_end_ps) - std::max(start_ps, other_start_ps));
  }
};

// Measures how much time some intervals cover, counting overlaps once. They must be added in the
// order of their starts.
class IntervalUnion {
 public:
  void Add(int64_t start_ps, int64_t end_ps) {
    if (end_ps <= until_ps_) return;
    ps_ += end_ps - std::max(start_ps, until_ps_);
    until_ps_ = end_ps;
  }
  int64_t ps() const { return ps_; }
  // The part before `time_ps`. No interval that starts later may have been added yet.
  int64_t PsBefore(int64_t time_ps) const {
    return until_ps_ > time_ps ? ps_ - (until_ps_ - time_ps) : ps_;
  }

 private:
  int64_t until_ps_ = INT64_MIN;
  int64_t ps_ = 0;
};

}  // namespace planetrace::analysis
