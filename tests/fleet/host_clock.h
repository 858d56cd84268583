#pragma once

#include <cmath>
#include <cstdint>

#include "absl/time/clock.h"
#include "server/recording/machine_clock.h"

namespace planetrace::fleet {

// A simulated host's clock, against the true time that all hosts of the fleet share.
struct HostClock {
  // The wall clock when the program began, going on without steps.
  static int64_t TrueNowNs() { return EpochNs() + MachineClock().SteadyNs() - SteadyEpochNs(); }
  static int64_t EpochNs() {
    static const int64_t epoch_ns =
        MachineClock().WallNs() - MachineClock().SteadyNs() + SteadyEpochNs();
    return epoch_ns;
  }

  int64_t At(int64_t true_ns) const {
    return true_ns + skew_ns + std::llround(drift * static_cast<double>(true_ns - EpochNs()));
  }
  int64_t TrueTimeOf(int64_t host_ns) const {
    return EpochNs() +
           std::llround(static_cast<double>(host_ns - skew_ns - EpochNs()) / (1 + drift));
  }
  int64_t NowNs() const { return At(TrueNowNs()); }

  int64_t skew_ns = 0;  // How far it was ahead when the program began.
  double drift = 0;     // It runs faster by this share.

 private:
  static int64_t SteadyEpochNs() {
    static const int64_t steady_ns = MachineClock().SteadyNs();
    return steady_ns;
  }
};

}  // namespace planetrace::fleet
