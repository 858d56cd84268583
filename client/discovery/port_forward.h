#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "client/discovery/target.h"

namespace planetrace {

struct PortForwardPlan {
  std::vector<std::string> kubectl;  // The command, with its context and namespace.
  std::string kube_namespace;
  std::string pod;
  std::string container;
  int port = 0;
  absl::Duration timeout;  // For kubectl to begin forwarding.
};

absl::Status NoDaemonInPodError(const PortForwardPlan& plan);

// Runs `kubectl port-forward` when first opened, and again after a connection through it failed.
std::shared_ptr<Tunnel> NewPortForward(PortForwardPlan plan);

}  // namespace planetrace
