#pragma once

#include <string>

#include "client/capture/capture_context.h"
#include "client/capture/clock_prober.h"
#include "client/capture/download.h"

namespace planetrace {

// Looks after a host that has started. It downloads in a second task, goes on probing the clock,
// and tells the daemon when the window's end moves.
class HostRecording {
 public:
  // `wake` is set when the schedule or the download has changed. `started` is what the host was
  // told, and `stop_ns` the window's end on the common clock as it was then.
  HostRecording(CaptureContext& context, HostLink& link, ClockProber& prober, Download& download,
                Wakeup& wake, const v1::StartRequest& started, int64_t stop_ns);

  Task<> Run();

 private:
  Task<> FollowSchedule();
  Task<> EndLook();
  Task<> SendStop();
  bool ShouldCorrectStop() const;
  int64_t HostStopNs() const;

  CaptureContext& context_;
  const Schedule::State& state_;
  HostLink& link_;
  ClockProber& prober_;
  Download& download_;
  Wakeup& wake_;
  const std::string capture_id_;
  int64_t sent_stop_ns_;       // The last end of the window that the host was told.
  int64_t sent_host_stop_ns_;  // The same, on the host's clock as it was fitted then.
};

}  // namespace planetrace
