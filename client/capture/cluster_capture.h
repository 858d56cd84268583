// Captures one window of time on many hosts.
//
// Each host has a HostCapture, which is a task on the calling thread's EventLoop. Between runs of
// the loop, that thread makes the decisions that concern all hosts, and puts them in a Schedule:
//
//   1. It waits until every host is prepared, has failed or is silent. A silent one may join late.
//   2. It chooses a reference host, against which the others measure their clocks.
//   3. It sets the window, far enough ahead for every host to hear of it in time.
//   4. While the hosts record and download, it saves the manifest now and then, and moves the end
//      of the window if the observer asks it to.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "client/async/event_loop.h"
#include "client/capture/capture_observer.h"
#include "client/capture/cluster_plan.h"
#include "client/session/manifest.h"
#include "client/transport/dialer.h"

namespace planetrace {

// Writes the session into `folder`. Should the client die, the manifest there is enough for
// `fetch`. If no host starts, the folder is discarded, and the result has no window and says why.
absl::StatusOr<v1::Manifest> CaptureCluster(const ClusterPlan& plan, std::vector<LinkedHost> hosts,
                                            SessionFolder folder, CaptureObserver& observer,
                                            EventLoop& loop = EventLoop::Real());

}  // namespace planetrace
