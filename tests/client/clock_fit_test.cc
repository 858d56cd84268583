// Simulated clocks and links with seeded noise, judged against a true time that the fit never sees.

#include "client/cluster/clock_fit.h"

#include <gmock/gmock.h>

#include <random>

#include "client/cluster/cluster_clock.h"
#include "client/session/common_clock.h"
#include "proto/base/contract.h"

namespace planetrace {
namespace {

constexpr int64_t kTrueEpochNs = 1'800'000'000'000'000'000;
constexpr int64_t kSecondNs = 1'000'000'000;

struct SimulatedClock {
  int64_t offset_ns = 0;
  double drift = 0;

  int64_t At(int64_t true_ns) const {
    return kTrueEpochNs + true_ns + offset_ns + std::llround(drift * static_cast<double>(true_ns));
  }
};

struct SimulatedLink {
  double out_ns;
  double back_ns;
  double jitter_ns;
};

constexpr SimulatedLink kRack = {20e3, 20e3, 10e3};
constexpr SimulatedLink kLaptop = {45e6, 5e6, 5e6};

class Simulation {
 public:
  explicit Simulation(int seed) : random_(seed) {}

  double Between(double low, double high) {
    return std::uniform_real_distribution(low, high)(random_);
  }
  SimulatedClock AnyClock(double max_drift) {
    return {static_cast<int64_t>(Between(-4e12, 4e12)), Between(-max_drift, max_drift)};
  }

  // A burst at each whole second from 0 to `seconds`. One leg in twenty is held up for long.
  std::vector<v1::ClockSample> Trips(const SimulatedClock& asker, const SimulatedClock& asked,
                                     const SimulatedLink& link, int seconds, int per_burst) {
    const auto leg = [&](double least_ns) {
      const double jitter = std::exponential_distribution(1.0)(random_) * link.jitter_ns;
      return static_cast<int64_t>(least_ns + jitter * (Between(0, 1) < 0.05 ? 100 : 1));
    };
    std::vector<v1::ClockSample> samples;
    for (int second = 0; second <= seconds; ++second) {
      int64_t now = second * kSecondNs;
      for (int trip = 0; trip < per_burst; ++trip) {
        v1::ClockSample& sample = samples.emplace_back();
        sample.set_sent_ns(asker.At(now));
        sample.set_remote_ns(asked.At(now += leg(link.out_ns)));
        sample.set_received_ns(asker.At(now += leg(link.back_ns)));
      }
    }
    return samples;
  }

  v1::ProbePeerResponse PeerTrips(const SimulatedClock& host, const SimulatedClock& reference,
                                  int seconds) {
    v1::ProbePeerResponse response;
    for (const auto& sample : Trips(host, reference, kRack, seconds, 50)) {
      *response.add_samples() = sample;
    }
    return response;
  }

 private:
  std::mt19937_64 random_;
};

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
    Simulation world(seed);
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
    Simulation world(seed);
    const SimulatedClock host = world.AnyClock(100e-6);
    const v1::HostClock clock = FitOf(world.Trips({}, host, kRack, 5, 50), 5);
    ASSERT_LT(WorstErrorNs(clock, host, {}, 5), 2000) << "seed " << seed;
    ASSERT_LT(clock.error_bound_ns(), 25'000) << "seed " << seed;
    ASSERT_NEAR(clock.drift_ppb(), host.drift * 1e9, 500) << "seed " << seed;
  }
}

TEST(ClockFit, APoorLinkInventsNoDrift) {
  for (int seed = 0; seed < 100; ++seed) {
    Simulation world(seed);
    const v1::HostClock clock = FitOf(world.Trips({}, world.AnyClock(0), kLaptop, 2, 3), 2);
    ASSERT_LT(std::abs(clock.drift_ppb()), 5000) << "seed " << seed;
  }
}

TEST(ClockFit, AClockThatChangesItsRateWidensTheBound) {
  Simulation world(1);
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
  for (const auto& trip : Simulation(1).Trips({}, {0, 30e-6}, kRack, 3600, 5)) {
    fit.AddTripToHost(trip);
  }
  EXPECT_LT(fit.fence_count(), 100);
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

// Host 0 is the reference, 1 and 2 reach it, 3 does not, and 4 never answered.
TEST(ClusterClock, AnyTwoHostsAgreeWithinTheSumOfTheirBounds) {
  constexpr int kSeconds = 5;
  for (int seed = 0; seed < 50; ++seed) {
    Simulation world(seed);
    const SimulatedClock client;
    std::vector<SimulatedClock> hosts;
    ClusterClock cluster(5);
    for (size_t i = 0; i < 4; ++i) {
      hosts.push_back(world.AnyClock(200e-6));
      cluster.AddClientTrips(i, world.Trips(client, hosts[i], seed % 2 ? kLaptop : kRack, 5, 3));
    }
    for (const size_t i : {1, 2}) {
      cluster.AddPeerTrips(i, world.PeerTrips(hosts[i], hosts[0], kSeconds));
    }
    cluster.SetReference(0, client.At(0));

    const CommonWindow window = {client.At(0), client.At(kSeconds * kSecondNs)};
    std::vector<v1::HostClock> fits;
    for (size_t i = 0; i < 5; ++i) fits.push_back(cluster.ClockOf(i, window));
    ASSERT_EQ(fits[0].error_bound_ns(), 0);
    ASSERT_EQ(fits[1].method(), "peer");
    ASSERT_EQ(fits[3].method(), "client");
    ASSERT_EQ(fits[4].error_bound_ns(), kUnknownBound);
    for (int64_t now = kSecondNs / 10; now < kSeconds * kSecondNs; now += kSecondNs / 5) {
      const auto common = [&](size_t i) { return ToCommonNs(fits[i], hosts[i].At(now)); };
      ASSERT_LE(std::abs(common(0) - client.At(now)), fits[0].wall_error_bound_ns()) << seed;
      ASSERT_LE(std::abs(common(1) - common(2)), 3000) << "seed " << seed;
      for (size_t i = 1; i < 4; ++i) {
        ASSERT_LE(std::abs(common(i) - common(0)), fits[i].error_bound_ns()) << "seed " << seed;
      }
    }
  }
}

}  // namespace
}  // namespace planetrace
