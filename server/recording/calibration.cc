#include "server/recording/calibration.h"

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "proto/base/contract.h"
#include "proto/base/file.h"

namespace planetrace {
namespace {

struct ClockReading {
  uint64_t ticks = 0;
  int64_t time_ns = 0;
};

// The tightest of several, since any one can be interrupted.
template <typename Read>
ClockReading ReadBoth(const CaptureClock& clock, Read&& read) {
  constexpr int kTries = 32;
  ClockReading best;
  uint64_t shortest = UINT64_MAX;
  for (int i = 0; i < kTries; ++i) {
    const uint64_t before = clock.ReadTicks();
    const int64_t time_ns = read();
    const uint64_t took = clock.ReadTicks() - before;
    if (took >= shortest) continue;
    shortest = took;
    best = {before + took / 2, time_ns};
  }
  return best;
}

}  // namespace

abi::ClockKind BestClockKind() {
  if (Environment("PLANETRACE_CLOCK") == "monotonic") return abi::ClockKind::kMonotonic;
  // The kernel withdraws a counter that it finds unstable. A guest may use its hypervisor's clock
  // although the TSC is sound.
  const std::string usable =
      ReadFile("/sys/devices/system/clocksource/clocksource0/available_clocksource", 4096)
          .value_or("");
  return absl::StrContains(usable, "tsc ") || absl::StrContains(usable, "arch_sys_counter")
             ? abi::ClockKind::kCounter
             : abi::ClockKind::kMonotonic;
}

CaptureClock CalibrateClock(const MachineClock& machine, abi::ClockKind kind) {
  CaptureClock clock{.kind = kind};
  const auto steady = [&machine] { return machine.SteadyNs(); };
  const ClockReading first = ReadBoth(clock, steady);
  absl::SleepFor(absl::Milliseconds(20));
  const ClockReading last = ReadBoth(clock, steady);
  const ClockReading wall = ReadBoth(clock, [&machine] { return machine.WallNs(); });
  clock.ns_per_tick = static_cast<double>(last.time_ns - first.time_ns) /
                      static_cast<double>(last.ticks - first.ticks);
  clock.anchor_ticks = wall.ticks;
  clock.anchor_ns = wall.time_ns;
  return clock;
}

}  // namespace planetrace
