// The flags that every command that talks to daemons has.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/commands/command.h"
#include "client/discovery/discovery.h"
#include "client/discovery/kubernetes.h"
#include "client/transport/dialer.h"

namespace planetrace {

struct ConnectionFlags {
  DialOptions dial;
  std::optional<absl::Duration> given_timeout;

  void AddTo(Command& command);
  absl::Duration timeout() const;
};

struct ClusterFlags {
  HostSources sources;
  PodQuery pods;
  std::vector<std::string> pids;
  std::vector<std::string> ranks;
  std::string command_regex;
  ConnectionFlags connection;

  // Also takes the command's operands, as hosts.
  void AddTo(Command& command);
};

struct Cluster {
  std::vector<LinkedHost> hosts;
  v1::ProcessFilter filter;
};

absl::StatusOr<Cluster> OpenCluster(const ClusterFlags& flags);

// Prints the message. The exit code is "wrong usage" for a fault in what the user typed.
int UsageErrorOrFailure(const absl::Status& status);

}  // namespace planetrace
