// Captures one window of time on many hosts.
//
// Each host has a thread that runs a HostCapture. The calling thread makes the decisions that
// concern all of them, and publishes those in a Schedule:
//
//   1. It waits until every host is prepared or has failed.
//   2. It chooses a reference host, against which the others measure their clocks.
//   3. It sets the window, far enough ahead for every host to hear of it in time.
//   4. While the hosts record and download, it saves the manifest now and then, and moves the end
//      of the window if the observer asks it to.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "client/capture/capture_observer.h"
#include "client/capture/cluster_plan.h"
#include "client/capture/time_source.h"
#include "client/session/manifest.h"
#include "client/transport/dialer.h"

namespace planetrace {

// Writes the session into `folder`. Should the client die, the manifest there is enough for
// `fetch`. If no host starts, the folder is discarded, and the result has no window and says why.
absl::StatusOr<v1::Manifest> CaptureCluster(const ClusterPlan& plan, std::vector<LinkedHost> hosts,
                                            SessionFolder folder, CaptureObserver& observer,
                                            TimeSource& time = TimeSource::Real());

}  // namespace planetrace
