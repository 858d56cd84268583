#include "client/capture/cluster_clock.h"

#include <algorithm>
#include <utility>

#include "proto/base/contract.h"
#include "proto/clock/common_clock.h"

namespace planetrace {
namespace {

// A host's clock against the reference's, from the fit of each against the client's.
v1::HostClock ThroughClient(const v1::HostClock& host, const v1::HostClock& reference) {
  // The drift is the change of the offset over this time, which is so long that rounding the two
  // offsets does not matter.
  constexpr int64_t kBaselineNs = 1'000'000'000'000'000;
  constexpr int64_t kRoundingNs = 4;
  const auto offset_at = [&](int64_t host_ns) {
    return host_ns - ToHostNs(reference, ToCommonNs(host, host_ns));
  };
  v1::HostClock clock = host;
  clock.set_offset_ns(offset_at(host.reference_ns()));
  clock.set_drift_ppb(
      static_cast<double>(offset_at(host.reference_ns() + kBaselineNs) - clock.offset_ns()) * 1e9 /
      kBaselineNs);
  const int64_t bound_ns = host.error_bound_ns() + reference.error_bound_ns();
  clock.set_error_bound_ns(bound_ns + std::llround(kMaxDrift * static_cast<double>(bound_ns)) +
                           kRoundingNs);
  return clock;
}

}  // namespace

const std::optional<v1::HostClock>& ClusterClock::CachedFit::Solve(CommonWindow window) const {
  if (std::exchange(solved_for_, window) != window) {
    solution_ = fit_.Solve(window.start_ns, window.stop_ns);
  }
  return solution_;
}

void ClusterClock::AddClientTrips(size_t host, const std::vector<v1::ClockSample>& samples) {
  Trips& trips = hosts_[host];
  for (const v1::ClockSample& sample : samples) {
    trips.client.Change().AddTripToHost(sample);
    const int64_t trip_ns = sample.received_ns() - sample.sent_ns();
    trips.quickest_ns = trips.quickest_ns == 0 ? trip_ns : std::min(trips.quickest_ns, trip_ns);
  }
}

void ClusterClock::AddPeerTrips(size_t host, const v1::ProbePeerResponse& response) {
  for (const v1::ClockSample& sample : response.samples()) {
    hosts_[host].peer.Change().AddTripFromHost(sample);
  }
}

void ClusterClock::SetReference(size_t host, int64_t now_ns) {
  const std::optional<v1::HostClock> fit = hosts_[host].client.Solve({now_ns, now_ns});
  if (!fit) return;
  reference_ = host;
  // This is never fitted again. The client's link is slow, so a new fit would move the window that
  // the hosts have already agreed on.
  reference_shift_ns_ = ToHostNs(*fit, now_ns) - now_ns;
}

v1::HostClock ClusterClock::ClockOf(size_t host, CommonWindow window) const {
  const Trips& trips = hosts_[host];
  const int64_t shift_ns = reference_shift_ns_;
  v1::HostClock clock;
  clock.set_error_bound_ns(kUnknownBound);
  const auto from_client = trips.client.Solve(window);
  if (!from_client) return clock;
  const auto reference_fit = reference_ ? hosts_[*reference_].client.Solve(window) : std::nullopt;
  clock = reference_fit ? ThroughClient(*from_client, *reference_fit) : *from_client;
  clock.set_method("client");
  if (!reference_fit) return clock;

  const auto from_peer = trips.peer.Solve({window.start_ns + shift_ns, window.stop_ns + shift_ns});
  if (host == reference_) {
    clock.Clear();
    clock.set_reference_ns(reference_fit->reference_ns());
    clock.set_method("reference");
  } else if (from_peer && from_peer->error_bound_ns() <= clock.error_bound_ns()) {
    clock = *from_peer;
    clock.set_method("peer");
  }
  clock.set_offset_ns(clock.offset_ns() + shift_ns);
  const auto distance_from_client_ns = [&](int64_t ns) {
    return std::abs(ToCommonNs(*reference_fit, ns + shift_ns) - ns);
  };
  clock.set_wall_error_bound_ns(
      reference_fit->error_bound_ns() +
      std::max(distance_from_client_ns(window.start_ns), distance_from_client_ns(window.stop_ns)));
  return clock;
}

int64_t ClusterClock::RoundTripNs(size_t host) const { return hosts_[host].quickest_ns; }

bool ClusterClock::HasPeerTrips(size_t host) const { return hosts_[host].peer.has_trips(); }

}  // namespace planetrace
