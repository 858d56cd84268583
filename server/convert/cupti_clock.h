#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "server/convert/timeline.h"

namespace planetrace {

// Turns CUPTI's times into the daemon's. CUPTI follows the wall clock, which can be slewed and can
// step, unless another client has made it follow the TSC, as PyTorch's profiler does for good.
class CuptiClock {
 public:
  // CUPTI was attached at about `since_ns`.
  CuptiClock(const TickScale& scale, int64_t since_ns) : scale_(scale), since_ns_(since_ns) {}

  // Both clocks were read at the same moment. True if CUPTI's has stepped since the last pair.
  bool AddPair(uint64_t ticks, uint64_t cupti_time);

  // Nothing if `start` fits neither clock. An `end` of 0 has not come yet.
  std::optional<Span> Convert(uint64_t start, uint64_t end, int64_t now_ns) const;

 private:
  struct Pair {
    int64_t cupti_ns;
    int64_t daemon_ns;
  };
  using Stretch = std::vector<Pair>;  // Without a step.

  static int64_t Interpolate(const Stretch& stretch, int64_t cupti_ns);
  const Stretch* StretchOf(int64_t cupti_ns) const;

  const TickScale& scale_;
  const int64_t since_ns_;
  std::vector<Stretch> stretches_;
};

}  // namespace planetrace
