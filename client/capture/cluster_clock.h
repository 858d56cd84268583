#pragma once

#include <mutex>
#include <optional>
#include <vector>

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

  // The bound is unknown for a host without trips.
  v1::HostClock ClockOf(size_t host, CommonWindow window) const;

  // The quickest trip from the client.
  int64_t RoundTripNs(size_t host) const;
  bool HasPeerTrips(size_t host) const;

 private:
  struct Trips {
    ClockFit client;
    ClockFit peer;
    int64_t quickest_ns = 0;
  };

  mutable std::mutex mutex_;
  std::vector<Trips> hosts_;
  std::optional<size_t> reference_;
  int64_t reference_shift_ns_ = 0;
};

}  // namespace planetrace
