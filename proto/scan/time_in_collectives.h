#pragma once

#include "proto/scan/profile.h"

namespace planetrace::report {

// A collective that ran on the host counts as idle throughout.
Exposure ExposureOf(const ProcessProfile& process, const Collective& event);

// Tells for how much of any interval one of a process's collectives was under way, and no kernel
// of its own hid that.
class TimeInCollectives {
 public:
  explicit TimeInCollectives(const ProcessProfile& process);
  // Of these stretches, which may overlap and be in any order.
  explicit TimeInCollectives(std::vector<Interval> exposed);

  int64_t Within(const Interval& time) const {
    return std::max<int64_t>(0, Before(time.end_ps) - Before(time.start_ps));
  }

 private:
  struct Stretch : Interval {
    int64_t earlier_ps = 0;  // The total length of the stretches before it.
  };

  int64_t Before(int64_t time_ps) const;

  std::vector<Stretch> stretches_;
};

}  // namespace planetrace::report
