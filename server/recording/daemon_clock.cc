#include "server/recording/daemon_clock.h"

#include "absl/strings/match.h"
#include "proto/base/contract.h"
#include "proto/base/file.h"

namespace planetrace {
namespace {

constexpr absl::Duration kFirstMeasurement = absl::Milliseconds(20);
constexpr double kRefreshPeriodNs = 10e9;
constexpr double kBendAheadNs = 1e9;
constexpr int64_t kBaseLifeNs = 3'600'000 * kNsPerMs;
// In a longer interval, a short suspend would pass for a slightly different rate.
constexpr int64_t kLongestTrustedIntervalNs = 600'000 * kNsPerMs;
// NTP slews by up to 500 ppm. Four times that means a suspend, or a move to another machine.
constexpr double kLargestHonestError = 2000e-6;
// 0.05 ppm a second, which bends a capture of 10 s by under 3 us.
constexpr double kRateChangePerNs = 0.05e-6 / 1e9;
constexpr int64_t kNegligibleShiftNs = 10'000;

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

DaemonClock::DaemonClock(const MachineClock& machine, abi::ClockKind kind)
    : machine_(machine), kind_(kind) {
  base_ = next_base_ = SampleOf(&MachineClock::SteadyNs);
  machine_.Sleep(kFirstMeasurement);
  last_ = SampleOf(&MachineClock::SteadyNs);
  const Sample wall = SampleOf(&MachineClock::WallNs);
  const double rate = static_cast<double>(last_.time_ns - base_.time_ns) /
                      static_cast<double>(last_.ticks - base_.ticks);
  scale_ = {wall.ticks, wall.time_ns, rate, rate};
  rate_set_ns_ = last_.time_ns;
}

// The tightest of several tries, since any one can be interrupted.
DaemonClock::Sample DaemonClock::SampleOf(int64_t (MachineClock::*read)() const) const {
  constexpr int kTries = 32;
  Sample best;
  uint64_t shortest = UINT64_MAX;
  for (int i = 0; i < kTries; ++i) {
    const uint64_t before = machine_.Ticks(kind_);
    const int64_t time_ns = (machine_.*read)();
    const uint64_t took = machine_.Ticks(kind_) - before;
    if (took >= shortest) continue;
    shortest = took;
    best = {before + took / 2, time_ns};
  }
  return best;
}

double DaemonClock::NextRate(Sample now) {
  const auto rate_since = [now](Sample then) {
    return static_cast<double>(now.time_ns - then.time_ns) /
           static_cast<double>(now.ticks - then.ticks);
  };
  const double rate = scale_.ns_per_tick;
  const bool is_off = std::abs(rate_since(last_) / rate - 1) > kLargestHonestError;
  const bool was_off = std::exchange(last_interval_was_off_, is_off);
  const bool is_trusted = now.time_ns - last_.time_ns <= kLongestTrustedIntervalNs;
  if (is_off || !is_trusted) {
    base_ = next_base_ = now;
    rate_set_ns_ = now.time_ns;
    // Once may be a suspend. Twice in a row, the ticks have a new rate.
    return is_off && was_off && is_trusted && now.time_ns > last_.time_ns ? rate_since(last_)
                                                                          : rate;
  }
  const double leeway = rate * kRateChangePerNs *
                        static_cast<double>(now.time_ns - std::exchange(rate_set_ns_, now.time_ns));
  const double measured = rate_since(base_);
  if (now.time_ns - next_base_.time_ns > kBaseLifeNs) base_ = std::exchange(next_base_, now);
  return std::clamp(measured, rate - leeway, rate + leeway);
}

void DaemonClock::Refresh() {
  const Sample now = SampleOf(&MachineClock::SteadyNs);
  const double rate = scale_.ns_per_tick;
  if (now.ticks < last_.ticks) {
    // The counter has started again, as it may after a suspend. The steady clock bridges the gap.
    scale_ = {now.ticks, scale_.NsOf(last_.ticks) + now.time_ns - last_.time_ns, rate, rate};
    base_ = next_base_ = now;
  } else {
    const uint64_t bend_ticks = now.ticks + static_cast<uint64_t>(kBendAheadNs / rate);
    scale_ = {bend_ticks, scale_.NsOf(bend_ticks), rate, NextRate(now)};
  }
  last_ = now;
}

DaemonClock::Reading DaemonClock::Read() {
  const absl::MutexLock lock(&mutex_);
  const uint64_t ticks = machine_.Ticks(kind_);
  // Cores may disagree by a few ticks, which is no reason to think that the counter went back.
  const auto since = static_cast<int64_t>(ticks - last_.ticks);
  const double since_ns = static_cast<double>(since) * scale_.ns_per_tick;
  if (since_ns > kRefreshPeriodNs || since_ns < -kNsPerMs) Refresh();
  return {scale_.NsOf(ticks), scale_};
}

int64_t DaemonClock::ShiftToWallNs() {
  const TickScale scale = Read().scale;
  const Sample wall = SampleOf(&MachineClock::WallNs);
  const int64_t shift_ns = wall.time_ns - scale.NsOf(wall.ticks);
  const absl::MutexLock lock(&mutex_);
  if (std::abs(shift_ns - shift_ns_) > kNegligibleShiftNs) shift_ns_ = shift_ns;
  return shift_ns_;
}

}  // namespace planetrace
