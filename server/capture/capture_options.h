// What a Prepare request asks of the daemon, with its defaults filled in.
#pragma once

#include "absl/status/status.h"
#include "proto/profiler.pb.h"
#include "server/recording/subscriber.h"

namespace planetrace {

absl::Status CheckOptions(const v1::CaptureOptions& options);
// All but the subscriber, and what depends on the process.
SubscriptionRequest SubscriptionFor(const v1::PrepareRequest& request);
// How long a capture with `only_samples` waits for a process that gives none.
absl::Duration LongestLookOf(const v1::PrepareRequest& request);
// The capture ends when nobody has asked about it for this long.
absl::Duration LeaseOf(const v1::PrepareRequest& request);

// Whether it asks for the history and nothing more.
bool IsAllPast(const v1::PrepareRequest& request);

}  // namespace planetrace
