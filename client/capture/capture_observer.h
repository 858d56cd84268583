#pragma once

#include <functional>
#include <vector>

#include "client/capture/cluster_clock.h"
#include "client/capture/download.h"

namespace planetrace {

// Is told how a capture or a fetch is going, and can end it early. It is called on the thread that
// called CaptureCluster or FetchSession.
class CaptureObserver {
 public:
  enum class Phase { kWaiting, kPreparing, kRecording, kDownloading };
  enum class Action {
    kContinue,
    kStop,     // Close the window now, and download what it holds.
    kAbandon,  // Close the window now, and leave the rest of the download to `fetch`.
  };
  struct State {
    Phase phase;
    CommonWindow window;
    // A function, since the list is costly to make for many hosts and is seldom needed.
    std::function<std::vector<HostProgress>()> hosts;
    int64_t history_until_ns = 0;  // The window's part before it is the past, which takes no time.
    // For a capture of steps: how many are wanted, and how many of them every job has.
    size_t steps_wanted = 0;
    size_t steps_so_far = 0;
    int64_t least_ns = 0;  // ClusterPlan::least_duration.
  };

  virtual ~CaptureObserver() = default;

  // Called every few milliseconds. The phase is kRecording only once the window is open on every
  // host that answers in time.
  virtual Action OnTick(const State& state) = 0;
};

}  // namespace planetrace
