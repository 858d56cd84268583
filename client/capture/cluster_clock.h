#pragma once

#include <optional>
#include <vector>

#include "proto/clock/clock_fit.h"

namespace planetrace {

// Nanoseconds since 1970 on the common clock. 0: not decided yet.
struct CommonWindow {
  int64_t start_ns = 0;
  int64_t stop_ns = 0;

  bool operator==(const CommonWindow&) const = default;
};

// Puts the hosts of a capture on one clock. With a reference host, that is the reference's clock,
// shifted once to agree with the client's; without one it is the client's.
class ClusterClock {
 public:
  explicit ClusterClock(size_t hosts) : hosts_(hosts) {}

  void AddClientTrips(size_t host, const std::vector<v1::ClockSample>& samples);
  // Trips from `host` to the host that is, or is about to be, the reference.
  void AddPeerTrips(size_t host, const v1::ProbePeerResponse& response);

  // `host` must have client trips. `now_ns` is the client's time.
  void SetReference(size_t host, int64_t now_ns);

  // The host's clock against the common one, with an error bound that holds within `window`. For a
  // host without trips, the bound is kUnknownBound.
  v1::HostClock ClockOf(size_t host, CommonWindow window) const;

  // The quickest trip from the client.
  int64_t RoundTripNs(size_t host) const;
  bool HasPeerTrips(size_t host) const;

 private:
  // Every save of the manifest asks for every host's fit, and few of them have changed since.
  class CachedFit {
   public:
    ClockFit& Change() {
      solved_for_.reset();
      return fit_;
    }
    const std::optional<v1::HostClock>& Solve(CommonWindow window) const;
    bool has_trips() const { return fit_.constraint_count() > 0; }

   private:
    ClockFit fit_;
    mutable std::optional<CommonWindow> solved_for_;
    mutable std::optional<v1::HostClock> solution_;
  };
  struct Trips {
    CachedFit client;  // The host against the client.
    CachedFit peer;    // The host against the reference.
    int64_t quickest_ns = 0;
  };

  std::vector<Trips> hosts_;
  std::optional<size_t> reference_;
  int64_t reference_shift_ns_ = 0;  // The reference's clock minus the common clock.
};

}  // namespace planetrace
