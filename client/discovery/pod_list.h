// What `kubectl get pods -o json` says about where a daemon can be reached.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace planetrace {

struct Pod {
  std::string name;
  std::string kube_namespace;
  std::string host_name;     // The pod's name, or for a DaemonSet's pod its node's.
  std::string container;     // The one that runs the daemon.
  int port = 0;              // 0 if neither the pod's ports nor the daemon's flags give it.
  std::string token_secret;  // The Secret that the daemon's token comes from, if any.
  std::string problem;       // Why it cannot be captured now, if so.
  bool has_host_network = false;
  bool daemon_knows_pod = false;     // It has --pod.
  bool daemon_has_pod_name = false;  // Its --name is the pod's.
};

absl::StatusOr<std::vector<Pod>> ParsePodList(const std::string& json);

}  // namespace planetrace
