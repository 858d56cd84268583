#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/profiler.pb.h"

namespace planetrace {

// All that the client asks of one host: the calls of profiler.proto, whatever carries them.
// Any thread may call any method. An error's message is worded for the user, and becomes the
// host's reason. UNAVAILABLE means that another try may work.
class HostLink {
 public:
  using Timeout = absl::Duration;
  using Receiver = std::function<absl::Status(const v1::ReadResponse&)>;

  virtual ~HostLink() = default;

  virtual absl::StatusOr<v1::ListProcessesResponse> ListProcesses(
      const v1::ListProcessesRequest& request, Timeout timeout) = 0;
  virtual absl::StatusOr<v1::PrepareResponse> Prepare(const v1::PrepareRequest& request,
                                                      Timeout timeout) = 0;
  // Times a short burst of round trips by ClientNowNs.
  virtual absl::StatusOr<std::vector<v1::ClockSample>> ProbeClock(const std::string& capture_id,
                                                                  int trips, Timeout timeout) = 0;
  virtual absl::StatusOr<v1::ProbePeerResponse> ProbePeer(const v1::ProbePeerRequest& request,
                                                          Timeout timeout) = 0;
  virtual absl::Status Start(const v1::StartRequest& request, Timeout timeout) = 0;
  virtual absl::Status Stop(const v1::StopRequest& request, Timeout timeout) = 0;
  // Passes each message to `receive`, until the stream ends, `receive` fails, or nothing has come
  // for `idle_timeout`.
  virtual absl::Status Read(const v1::ReadRequest& request, Timeout idle_timeout,
                            const Receiver& receive) = 0;
  virtual absl::Status Release(const v1::ReleaseRequest& request, Timeout timeout) = 0;

  // False for an XLA profiler server. Its clock cannot be probed while it records, and its download
  // cannot be resumed.
  virtual bool IsDaemon() const { return true; }

  // Ends the calls that are running now.
  virtual void CancelCalls() = 0;
};

}  // namespace planetrace
