// Lines up the clocks of a job's hosts more closely than the capture could.
//
// All members leave a collective together. So where two hosts' ends differ by the same amount time
// after time, that is the error of their clocks. This also serves traces that have no common clock.
#pragma once

#include <vector>

#include "proto/scan/profile.h"

namespace planetrace::report {

struct JobGraph;

class LaneClocks {
 public:
  LaneClocks() = default;
  // From the meetings that the graph has so far.
  LaneClocks(const Profile& profile, const JobGraph& graph);

  // A lane's time on the common clock.
  Interval Align(int lane, const Interval& time) const {
    const int64_t shift_ps = lanes_[lane].shift_ps;
    return {time.start_ps + shift_ps, time.end_ps + shift_ps};
  }
  // How far apart two lanes' aligned times may still be, or kUnknownBound.
  int64_t BoundPs(int lane, int other) const;

 private:
  struct Clock {
    int process = 0;
    int root = -1;  // The host whose clock it was lined up with.
    int64_t shift_ps = 0;
    int64_t error_ps = 0;
  };

  const Profile* profile_ = nullptr;
  std::vector<Clock> lanes_;
};

}  // namespace planetrace::report
