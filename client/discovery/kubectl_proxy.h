// Reaches any number of pods through one `kubectl proxy`. That listens in a private folder, adds
// the user's credentials to each request, and lets nothing through but port-forwards.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/discovery/port_forward.h"

namespace planetrace {

class KubectlProxy;

// `kubectl` is the command, with its context. It starts when the first tunnel opens, and again if
// it ends or hangs.
std::shared_ptr<KubectlProxy> NewKubectlProxy(std::vector<std::string> kubectl,
                                              absl::Duration timeout);

std::shared_ptr<Tunnel> NewProxiedForward(std::shared_ptr<KubectlProxy> proxy,
                                          PortForwardPlan plan);

}  // namespace planetrace
