#include "proto/clock/clock_fit.h"

#include <gmock/gmock.h>

#include "proto/clock/common_clock.h"
#include "tests/support/simulated_clocks.h"

namespace planetrace {
namespace {

int64_t WorstErrorNs(const v1::HostClock& fit, const SimulatedClock& host,
                     const SimulatedClock& base, int seconds) {
  int64_t worst = 0;
  for (int64_t now = 0; now <= seconds * kSecondNs; now += seconds * kSecondNs / 4) {
    worst = std::max(worst, std::abs(ToCommonNs(fit, host.At(now)) - base.At(now)));
  }
  return worst;
}

v1::HostClock FitOf(const std::vector<v1::ClockSample>& trips_to_host, int seconds) {
  ClockFit fit;
  for (const v1::ClockSample& sample : trips_to_host) fit.AddTripToHost(sample);
  return *fit.Solve(kTrueEpochNs, kTrueEpochNs + seconds * kSecondNs);
}

TEST(ClockFit, TheBoundHoldsOnAnyLinkAndBeyondTheLastProbe) {
  for (int seed = 0; seed < 1000; ++seed) {
    ClockSimulation world(seed);
    const SimulatedClock base;
    const SimulatedClock host = world.AnyClock(0.9 * kMaxDrift);
    const auto any_delay = [&] { return std::pow(10, world.Between(0, 8)); };
    const SimulatedLink link = {any_delay(), any_delay(), any_delay() / 10};
    const int probed = seed % 7;
    const int window = 1 + seed % 11;
    ClockFit fit;
    if (seed % 2 == 0) {
      for (const auto& trip : world.Trips(base, host, link, probed, 5)) fit.AddTripToHost(trip);
    } else {
      for (const auto& trip : world.Trips(host, base, link, probed, 5)) fit.AddTripFromHost(trip);
    }
    const v1::HostClock clock = *fit.Solve(base.At(0), base.At(window * kSecondNs));
    ASSERT_LE(WorstErrorNs(clock, host, base, window), clock.error_bound_ns()) << "seed " << seed;
  }
}

TEST(ClockFit, AnEvenLinkGivesMicrosecondsAndABoundOfHalfATrip) {
  for (int seed = 0; seed < 100; ++seed) {
    ClockSimulation world(seed);
    const SimulatedClock host = world.AnyClock(100e-6);
    const v1::HostClock clock = FitOf(world.Trips({}, host, kRack, 5, 50), 5);
    ASSERT_LT(WorstErrorNs(clock, host, {}, 5), 2000) << "seed " << seed;
    ASSERT_LT(clock.error_bound_ns(), 25'000) << "seed " << seed;
    ASSERT_NEAR(clock.drift_ppb(), host.drift * 1e9, 500) << "seed " << seed;
  }
}

TEST(ClockFit, APoorLinkInventsNoDrift) {
  for (int seed = 0; seed < 100; ++seed) {
    ClockSimulation world(seed);
    const v1::HostClock clock = FitOf(world.Trips({}, world.AnyClock(0), kLaptop, 2, 3), 2);
    ASSERT_LT(std::abs(clock.drift_ppb()), 5000) << "seed " << seed;
  }
}

TEST(ClockFit, AClockThatChangesItsRateWidensTheBound) {
  ClockSimulation world(1);
  const auto bend_ns = [](int64_t ns) { return std::max<int64_t>(0, ns - 5 * kSecondNs) / 5000; };
  std::vector<v1::ClockSample> trips = world.Trips({}, {}, kRack, 10, 50);
  for (auto& trip : trips) {
    trip.set_remote_ns(trip.remote_ns() + bend_ns(trip.remote_ns() - kTrueEpochNs));
  }
  const v1::HostClock clock = FitOf(trips, 10);
  for (int64_t now = 0; now <= 10 * kSecondNs; now += kSecondNs / 2) {
    EXPECT_LE(std::abs(ToCommonNs(clock, kTrueEpochNs + now + bend_ns(now)) - kTrueEpochNs - now),
              clock.error_bound_ns());
  }
}

TEST(ClockFit, AnHourOfProbesTakesLittleMemory) {
  ClockFit fit;
  for (const auto& trip : ClockSimulation(1).Trips({}, {0, 30e-6}, kRack, 3600, 5)) {
    fit.AddTripToHost(trip);
  }
  EXPECT_LT(fit.constraint_count(), 100);
}

TEST(ClockFit, NonsenseGivesNoFit) {
  ClockFit fit;
  v1::ClockSample sample;
  sample.set_sent_ns(2);
  sample.set_received_ns(1);
  fit.AddTripFromHost(sample);
  sample.set_received_ns(3);
  sample.set_remote_ns(INT64_MIN);
  fit.AddTripToHost(sample);
  EXPECT_FALSE(fit.Solve(0, 1));
}

}  // namespace
}  // namespace planetrace
