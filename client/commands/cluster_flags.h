// The flags that every command that talks to daemons has.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/capture/cluster_plan.h"
#include "client/commands/command.h"
#include "client/commands/private_daemon.h"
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
  bool no_daemon = false;
  ConnectionFlags connection;

  // Also takes the command's operands, as hosts.
  void AddTo(Command& command);
  // Whether they name processes in a way that also reaches those with no agent.
  bool NamesProcesses() const { return !pids.empty() || !command_regex.empty(); }
  // Whether they name hosts other than by the command's operands.
  bool HasHostOptions() const {
    return !sources.files.empty() || !sources.slurm_jobs.empty() || !sources.dns_names.empty() ||
           !pods.selectors.empty();
  }
  bool NamesHosts() const { return !sources.lists.empty() || HasHostOptions(); }
};

struct Cluster {
  std::unique_ptr<PrivateDaemon> private_daemon;  // Null unless one had to be started.
  std::vector<LinkedHost> hosts;
  v1::ProcessFilter filter;
  std::string warning;  // That pods may have reached another's daemon. It has been printed.
};

// Reading a process from outside needs no lasting daemon. So with `may_start_daemon`, this machine
// gets a private one if the flags name no host and none is running.
absl::StatusOr<Cluster> OpenCluster(const ClusterFlags& flags, bool may_start_daemon = false);

// A capture of the cluster's processes, whose window is yet to be set.
ClusterPlan PlanFor(const Cluster& cluster, const ConnectionFlags& connection);

// Prints the message. The exit code is "wrong usage" for a fault in what the user typed.
int UsageErrorOrFailure(const absl::Status& status);

}  // namespace planetrace
