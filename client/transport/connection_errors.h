// What the user reads when a server cannot be reached. Each message names a cause and a cure.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/transport/connection_probe.h"

namespace planetrace {

enum class ServerKind { kDaemon, kXlaProfiler };

// The server that a call went to.
struct Endpoint {
  ServerKind kind = ServerKind::kDaemon;
  std::string address;  // As the user named it.
  bool is_tunnelled = false;
  ProbeRequest dialled;  // What was connected to, which for a tunnel is its end on this machine.
};

// For a call that failed to connect, or whose connection broke (ConnectionFault::kNone). The code
// is UNAVAILABLE wherever another try may work.
absl::Status ConnectionError(const Endpoint& endpoint, const ProbeResult& probe);

// For a call that ran out of time. The code is UNAVAILABLE.
Task<absl::Status> TimeoutError(const Endpoint& endpoint, absl::Duration timeout);

// For a server that does not have the method that was called.
absl::Status WrongServerError(const Endpoint& endpoint);

}  // namespace planetrace
