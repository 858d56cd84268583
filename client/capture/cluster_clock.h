#pragma once

#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "proto/clock/clock_fit.h"

namespace planetrace {

// Nanoseconds since 1970 on the common clock. 0: not decided yet.
struct CommonWindow {
  int64_t start_ns = 0;
  int64_t stop_ns = 0;
};

// Puts the hosts of a capture on one clock. With a reference host, that is the reference's clock,
// shifted once to agree with the client's; without one it is the client's. Thread-safe.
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
  struct Trips {
    ClockFit client;  // The host against the client.
    ClockFit peer;    // The host against the reference.
    int64_t quickest_ns = 0;
  };

  mutable absl::Mutex mutex_;
  std::vector<Trips> hosts_ ABSL_GUARDED_BY(mutex_);
  std::optional<size_t> reference_ ABSL_GUARDED_BY(mutex_);
  // The reference's clock minus the common clock.
  int64_t reference_shift_ns_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace planetrace
