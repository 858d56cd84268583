// How the daemon tells time. Every time in it is in nanoseconds on the daemon's one clock, which
// began as the wall clock and never steps.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace planetrace {

inline constexpr int64_t kNsPerMs = 1'000'000;
inline constexpr int64_t kNeverNs = int64_t{1} << 62;

struct Span {
  int64_t start_ns = 0;
  int64_t end_ns = 0;
};

// The time that a subscriber asks for. Both ends belong to it.
struct Window {
  bool Overlaps(Span span) const { return span.end_ns >= start_ns && span.start_ns <= stop_ns; }
  bool operator==(const Window&) const = default;

  int64_t start_ns = kNeverNs;
  int64_t stop_ns = kNeverNs;
};

// Turns the agents' ticks into time. It is a line that bends at one point, so that a better
// measurement of the rate moves none of the times that were worked out before.
struct TickScale {
  int64_t NsOf(uint64_t ticks) const {
    constexpr double kLimitNs = 1e18;  // Ticks come from the job, and may be nonsense.
    const auto since = static_cast<int64_t>(ticks - bend_ticks);
    const double ns = static_cast<double>(since) * (since < 0 ? earlier_ns_per_tick : ns_per_tick);
    if (std::abs(ns) > kLimitNs) [[unlikely]] {
      return bend_ns + static_cast<int64_t>(std::copysign(kLimitNs, ns));
    }
    return bend_ns + static_cast<int64_t>(ns);
  }
  uint64_t TicksOf(int64_t ns) const {
    constexpr double kLimitTicks = 4e18;
    const double rate = ns < bend_ns ? earlier_ns_per_tick : ns_per_tick;
    const int64_t ticks = std::llround(
        std::clamp(static_cast<double>(ns - bend_ns) / rate, -kLimitTicks, kLimitTicks));
    return ticks < 0 ? bend_ticks - std::min<uint64_t>(-ticks, bend_ticks) : bend_ticks + ticks;
  }

  uint64_t bend_ticks = 0;
  int64_t bend_ns = 0;
  double earlier_ns_per_tick = 1;
  double ns_per_tick = 1;
};

}  // namespace planetrace
