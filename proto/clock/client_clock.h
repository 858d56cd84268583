#pragma once

#include <chrono>
#include <cstdint>

namespace planetrace {

// Nanoseconds since 1970. It reads the wall clock once and follows the monotonic clock from there,
// so setting the time during a capture does not move its window.
inline int64_t ClientNowNs() {
  using std::chrono::nanoseconds;
  const auto steady = [] {
    return nanoseconds(std::chrono::steady_clock::now().time_since_epoch());
  };
  static const nanoseconds kShift = [&] {
    const nanoseconds wall = std::chrono::system_clock::now().time_since_epoch();
    return wall - steady();
  }();
  return (steady() + kShift).count();
}

}  // namespace planetrace
