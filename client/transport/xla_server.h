// The profiler server inside a JAX or other XLA job, which `xla://HOST:PORT` names.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/transport/host_link.h"
#include "proto/tensorflow_profiler.pb.h"

namespace planetrace {

// Calls and errors are as HostLink's.
class XlaServer {
 public:
  virtual ~XlaServer() = default;

  // Returns the encoded XSpace. FAILED_PRECONDITION if the server is too old to return it.
  // With `trip`, it also says when the request left and the answer came.
  virtual Task<absl::StatusOr<std::string>> Profile(const tensorflow::ProfileRequest& request,
                                                    absl::Duration timeout,
                                                    v1::ClockSample* trip) = 0;
  // Ends a running Profile early, which then returns what it has.
  virtual Task<absl::Status> Terminate(const std::string& session_id, absl::Duration timeout) = 0;
  virtual Task<absl::Status> Ping(absl::Duration timeout) = 0;
  virtual void CancelCalls() = 0;
};

// Does in the client what a daemon would, so that the server takes part in a capture as any host.
std::unique_ptr<HostLink> NewXlaLink(std::unique_ptr<XlaServer> server);

}  // namespace planetrace
