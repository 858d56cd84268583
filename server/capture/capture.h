#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/profiler.pb.h"

namespace planetrace {

// What a client reads of a capture.
class FrameSource {
 public:
  virtual ~FrameSource() = default;

  // Once a report says `finished`, its `spool_bytes` is final.
  virtual v1::CaptureReport Report() = 0;

  // Up to `max_bytes` of the spool. Waits at most `patience` for some to come, and not at all once
  // the capture has finished. Renews the lease.
  virtual absl::StatusOr<std::string> Read(uint64_t offset, size_t max_bytes,
                                           absl::Duration patience) = 0;
};

// One capture, running or stored. Any thread may call any method.
class Capture : public FrameSource {
 public:
  // The capture's clock: the wall clock at Prepare, going on at the rate of the daemon's clock.
  virtual int64_t NowNs() const = 0;
  // False for a capture from before the daemon's restart, whose clock went with the old daemon.
  virtual bool has_clock() const = 0;
  // What a peer must show to read that clock.
  virtual const std::string& peer_secret() const = 0;

  // Times are as in StartRequest and StopRequest. Both can be repeated. If the window is about to
  // open, Start waits a moment for the agents to be recording.
  virtual absl::Status Start(int64_t start_ns, int64_t stop_ns) = 0;
  virtual void Stop(int64_t stop_ns) = 0;

  // The same capture as a summary. The result must not outlive this one.
  virtual std::unique_ptr<FrameSource> Summary(const v1::SummaryOptions& options) = 0;
};

}  // namespace planetrace
