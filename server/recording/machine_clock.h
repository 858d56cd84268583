#pragma once

#include <cstdint>

#include "absl/time/clock.h"
#include "tracer/abi/shared_memory.h"
#include "tracer/abi/ticks.h"

namespace planetrace {

// What this machine believes the time to be. Tests pass in one that is wrong, or that runs through
// months in an instant.
class MachineClock {
 public:
  virtual ~MachineClock() = default;

  virtual int64_t WallNs() const { return abi::ReadClockNs(CLOCK_REALTIME); }
  // Never steps. Only its rate is used.
  virtual int64_t SteadyNs() const { return abi::ReadClockNs(CLOCK_MONOTONIC); }
  // What the agents put into their records.
  virtual uint64_t Ticks(abi::ClockKind kind) const {
    return kind == abi::ClockKind::kCounter ? abi::ReadCounter()
                                            : abi::ReadClockNs(CLOCK_MONOTONIC);
  }
  virtual void Sleep(absl::Duration duration) const { absl::SleepFor(duration); }
};

}  // namespace planetrace
