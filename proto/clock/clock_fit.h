// Offset and drift of one clock against another, from round trips.
//
// A round trip does not measure the offset, but it constrains it: neither leg can take less than no
// time, so each trip gives one lower and one upper limit. The true offset is a line over time that
// passes above every lower limit and below every upper one:
//
//   offset |  v      v            v      upper limits
//          |     v ______------v----     the estimate: the middle of the widest band that fits
//          |--^----       ^
//          |        ^            ^       lower limits
//          +--------------------------- host time
//
// The error bound is the farthest that any such line gets from the estimate, so it holds however
// uneven the delays are. A slow trip gives loose limits, which change nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "proto/profiler.pb.h"

namespace planetrace {

// The largest difference in rate between two clocks that is allowed for: twice what NTP may slew.
inline constexpr double kMaxDrift = 1e-3;

class ClockFit {
 public:
  // A round trip that began and ended on the base clock, and read the host's clock in between.
  void AddTripToHost(const v1::ClockSample& sample);
  // The reverse: it began and ended on the host's clock.
  void AddTripFromHost(const v1::ClockSample& sample);

  // The host's clock against the base, with a bound that holds between these two times of the base
  // clock. There is no result without a plausible trip.
  std::optional<v1::HostClock> Solve(int64_t start_ns, int64_t stop_ns) const;

  size_t constraint_count() const { return lower_.size() + upper_.size(); }

  // A limit on the offset at one time. Both are in nanoseconds from the first sample's, so that a
  // double holds them to a fraction of a nanosecond.
  struct Constraint {
    double time = 0;
    double offset = 0;
  };

 private:
  void Add(int64_t lower_host_ns, int64_t lower_base_ns, int64_t upper_host_ns,
           int64_t upper_base_ns);

  int64_t origin_ns_ = 0;
  int64_t origin_offset_ns_ = 0;
  // Only the convex hulls are kept, since no line can touch the other limits. The upper limits have
  // their offsets negated, so that the same code serves both.
  std::vector<Constraint> lower_;
  std::vector<Constraint> upper_;
};

}  // namespace planetrace
