#include "client/capture/cluster_clock.h"

#include <gmock/gmock.h>

#include "proto/base/contract.h"
#include "proto/clock/common_clock.h"
#include "tests/support/simulated_clocks.h"

namespace planetrace {
namespace {

// Host 0 is the reference, 1 and 2 reach it, 3 does not, and 4 never answered.
TEST(ClusterClock, AnyTwoHostsAgreeWithinTheSumOfTheirBounds) {
  constexpr int kSeconds = 5;
  for (int seed = 0; seed < 50; ++seed) {
    ClockSimulation world(seed);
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
