// Offset and drift of one clock against another, from round trips.
//
// A round trip does not measure the offset; it fences it in, since neither leg takes less than no
// time. The true offset is a line that runs above every floor and below every ceiling:
//
//   offset |  v      v            v      ceilings
//          |     v ______------v----     the estimate: the middle of the widest corridor
//          |--^----       ^
//          |        ^            ^       floors
//          +--------------------------- host time
//
// The bound is the farthest that any line between the fences gets from the estimate, so it holds
// however uneven the delays are. A slow trip is a fence that touches nothing, and does no harm.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "proto/profiler.pb.h"

namespace planetrace {

// No two clocks are taken to differ in rate by more: twice what NTP may slew.
inline constexpr double kMaxDrift = 1e-3;

class ClockFit {
 public:
  // A trip timed by the base clock, which read the host's.
  void AddTripToHost(const v1::ClockSample& sample);
  // A trip timed by the host's clock, which read the base.
  void AddTripFromHost(const v1::ClockSample& sample);

  // The host's clock against the base, with a bound that holds between two times of the base.
  std::optional<v1::HostClock> Solve(int64_t start_ns, int64_t stop_ns) const;

  size_t fence_count() const { return floors_.size() + ceilings_.size(); }

  // Relative to the first sample, so that doubles hold them to a fraction of a nanosecond.
  struct Fence {
    double time = 0;
    double offset = 0;
  };

 private:
  void Add(int64_t floor_host_ns, int64_t floor_base_ns, int64_t ceiling_host_ns,
           int64_t ceiling_base_ns);

  int64_t origin_ns_ = 0;
  int64_t origin_offset_ns_ = 0;
  // Only the fences that some line could touch. Ceilings have their offsets negated.
  std::vector<Fence> floors_;
  std::vector<Fence> ceilings_;
};

}  // namespace planetrace
