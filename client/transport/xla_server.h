// The profiler server inside a JAX or other XLA job, which `xla://HOST:PORT` names.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/transport/host_link.h"
#include "proto/tensorflow_profiler.pb.h"

namespace planetrace {

// Its two calls. Any thread may call any method. Errors are as HostLink's.
class XlaServer {
 public:
  virtual ~XlaServer() = default;

  virtual absl::StatusOr<tensorflow::ProfileResponse> Profile(
      const tensorflow::ProfileRequest& request, absl::Duration timeout) = 0;
  virtual absl::Status Terminate(const std::string& session_id, absl::Duration timeout) = 0;
  virtual void CancelCalls() = 0;
};

// Does in the client what a daemon would, so that the server takes part in a capture as any host.
std::unique_ptr<HostLink> NewXlaLink(std::unique_ptr<XlaServer> server);

}  // namespace planetrace
