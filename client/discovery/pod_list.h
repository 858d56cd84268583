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
  int port = 0;              // 0 if the pod does not declare it.
  std::string token_secret;  // The Secret that the daemon's token comes from, if any.
  std::string problem;       // Why it cannot be captured now, if so.
};

absl::StatusOr<std::vector<Pod>> ParsePodList(const std::string& json);

}  // namespace planetrace
