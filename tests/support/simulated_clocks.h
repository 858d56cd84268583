// Simulated clocks and links with seeded noise, judged against a true time that the fit never sees.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "proto/profiler.pb.h"

namespace planetrace {

inline constexpr int64_t kTrueEpochNs = 1'800'000'000'000'000'000;
inline constexpr int64_t kSecondNs = 1'000'000'000;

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

inline constexpr SimulatedLink kRack = {20e3, 20e3, 10e3};
inline constexpr SimulatedLink kLaptop = {45e6, 5e6, 5e6};

class ClockSimulation {
 public:
  explicit ClockSimulation(int seed) : random_(seed) {}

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

}  // namespace planetrace
