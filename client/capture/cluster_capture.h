#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/capture/cluster_plan.h"
#include "client/capture/host_capture.h"
#include "client/session/manifest.h"
#include "client/transport/dialer.h"

namespace planetrace {

// Whoever waits for a capture. Called on the thread that called CaptureCluster.
class CaptureObserver {
 public:
  enum class Phase { kWaiting, kPreparing, kRecording, kDownloading };
  enum class Wish {
    kGoOn,
    kStop,     // Close the window now, and fetch what it holds.
    kAbandon,  // Also leave the rest of the download to `fetch`.
  };
  struct Moment {
    Phase phase;
    CommonWindow window;
    std::function<std::vector<HostProgress>()> hosts;
  };

  virtual ~CaptureObserver() = default;

  // Every few milliseconds. The phase is kRecording only once the window is open on every host.
  virtual Wish OnTick(const Moment& moment) = 0;
};

// Captures one window on all hosts into `folder`, whose manifest is kept fit for `fetch` all along.
// If no host starts, the folder is discarded and the manifest, with no window, says why.
absl::StatusOr<v1::Manifest> CaptureCluster(const ClusterPlan& plan, std::vector<LinkedHost> hosts,
                                            SessionFolder folder, CaptureObserver& observer);

}  // namespace planetrace
