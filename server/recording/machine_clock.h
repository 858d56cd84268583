#pragma once

#include <cstdint>
#include <ctime>

namespace planetrace {

// What this machine believes the time to be. It is read only to set up a capture's clock.
class MachineClock {
 public:
  virtual ~MachineClock() = default;

  virtual int64_t WallNs() const { return Read(CLOCK_REALTIME); }
  // Never steps. Only its rate is used.
  virtual int64_t SteadyNs() const { return Read(CLOCK_MONOTONIC); }

 private:
  static int64_t Read(clockid_t clock) {
    timespec now{};
    clock_gettime(clock, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }
};

}  // namespace planetrace
