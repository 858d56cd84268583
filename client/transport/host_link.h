#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/async/task.h"
#include "proto/profiler.pb.h"

namespace planetrace {

// All that the client asks of one host: the calls of profiler.proto, whatever carries them.
// Tasks of one EventLoop may make several calls at once. An error's message is worded for the user,
// and becomes the host's reason. UNAVAILABLE means that another try may work.
class HostLink {
 public:
  using Timeout = absl::Duration;
  using Receiver = std::function<absl::Status(const v1::ReadResponse&)>;
  template <typename Response>
  using Reply = Task<absl::StatusOr<Response>>;

  virtual ~HostLink() = default;

  virtual Reply<v1::ListProcessesResponse> ListProcesses(const v1::ListProcessesRequest& request,
                                                         Timeout timeout) = 0;
  virtual Reply<v1::PrepareResponse> Prepare(const v1::PrepareRequest& request,
                                             Timeout timeout) = 0;
  // Times a short burst of round trips by ClientNowNs.
  virtual Reply<std::vector<v1::ClockSample>> ProbeClock(const std::string& capture_id, int trips,
                                                         Timeout timeout) = 0;
  virtual Reply<v1::ProbePeerResponse> ProbePeer(const v1::ProbePeerRequest& request,
                                                 Timeout timeout) = 0;
  virtual Task<absl::Status> Start(const v1::StartRequest& request, Timeout timeout) = 0;
  virtual Task<absl::Status> Stop(const v1::StopRequest& request, Timeout timeout) = 0;
  // Passes each message to `receive`, until the stream ends, `receive` fails, or nothing has come
  // for `idle_timeout`.
  virtual Task<absl::Status> Read(const v1::ReadRequest& request, Timeout idle_timeout,
                                  const Receiver& receive) = 0;
  virtual Task<absl::Status> Release(const v1::ReleaseRequest& request, Timeout timeout) = 0;

  // Tells a host that is busy with another call from one that is gone. It fails only if the host
  // stays silent for `timeout`, and leaves the other calls alone.
  virtual Task<absl::Status> Ping(Timeout timeout) = 0;

  // False for an XLA profiler server. Its clock cannot be probed while it records, and its download
  // cannot be resumed.
  virtual bool IsDaemon() const { return true; }

  // Has the calls that are running now end soon.
  virtual void CancelCalls() = 0;
};

}  // namespace planetrace
