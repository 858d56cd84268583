#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "proto/profiler.pb.h"

namespace planetrace {

// A daemon whose tracers use up the time to prepare needs a little more to say so.
inline constexpr absl::Duration kPrepareAllowance = absl::Seconds(2);

// What the user asked for.
struct ClusterPlan {
  v1::CaptureOptions options;
  v1::ProcessFilter filter;
  std::optional<absl::Duration> duration;  // None: until it is told to stop.
  int64_t not_before_ns = 0;               // By ClientNowNs.
  absl::Duration prepare_timeout = absl::Seconds(10);
  absl::Duration timeout = absl::Seconds(10);  // For a host that has fallen silent.
  absl::Duration lease = absl::Seconds(30);    // For a daemon whose client has.
  std::string via;
  bool outlives_client = true;  // The daemons do, so `fetch` can finish a download.
};

}  // namespace planetrace
