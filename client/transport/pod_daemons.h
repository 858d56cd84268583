#pragma once

#include <string>
#include <vector>

#include "client/transport/dialer.h"

namespace planetrace {

// Makes sure that each pod on its node's network is linked to its own daemon, which may be on a
// spare port. A pod whose port leads to another's daemon is left to fail with that reason. Returns
// the names of the pods whose daemons cannot say whose they are.
std::vector<std::string> LinkPodsToOwnDaemons(std::vector<LinkedHost>& hosts, Dialer& dialer,
                                              absl::Duration timeout);

}  // namespace planetrace
