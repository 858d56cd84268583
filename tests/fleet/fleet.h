// Many hosts in one process. Each has a real daemon's gRPC servers, service and spool, and behind
// them a simulated job in place of agents.
//
//   scenario --> host_record --> simulated_capture --> spool --> RpcServers --> host_port -->
//   client (before the first client)    (simulated_host has them)       (server/rpc)   (delay,
//   loss)
//
// The Nth host is named gpuNNNN, and listens on 127.1.0.1 to 127.1.0.250, 127.1.1.1 and so on.
#pragma once

#include "absl/status/status.h"
#include "tests/fleet/options.h"

namespace planetrace::fleet {

// Serves until standard input ends or a signal comes, and then ends the process. It returns only if
// the fleet cannot start.
absl::Status Serve(const Options& options);

}  // namespace planetrace::fleet
