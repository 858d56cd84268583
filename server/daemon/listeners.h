// Turns the daemon's flags into an access policy for each address that it listens on.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/daemon/daemon_flags.h"
#include "server/daemon/metrics_server.h"
#include "server/rpc/access.h"

namespace planetrace {

// Loads the credentials for an address, and refuses flags that would let strangers in.
absl::StatusOr<TcpListener> PlanTcpListener(const Address& address, const DaemonFlags& flags);

// Whose processes a request for metrics may learn of. On loopback that is as for any other call.
// Elsewhere anyone gets the totals, but jobs need the token or --insecure.
MetricsServer::Identify MetricsAccess(const Address& address, std::string token, bool is_insecure);

}  // namespace planetrace
