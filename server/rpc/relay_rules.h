#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/base/address.h"

namespace planetrace {

// Where this daemon may carry its callers' connections. With no networks, nowhere.
struct RelayRules {
  std::vector<Network> networks;
  std::vector<int> ports;  // Empty: any.

  // The addresses of `address` that lie in the networks. Fails if there is none.
  absl::StatusOr<std::vector<SocketAddress>> ResolveAllowed(const Address& address) const;

  // Connects to an address that was checked, so a name cannot change its meaning in between.
  // ABORTED: it is allowed, but does not answer.
  // Unless `is_for_owner`, a daemon on this machine can tell that the caller is not this one's
  // user.
  absl::StatusOr<UniqueFd> Connect(const std::string& address, bool is_for_owner) const;
};

}  // namespace planetrace
