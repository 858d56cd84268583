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

  // The same, if its port is allowed too. The relay connects to these numbers, so a name cannot
  // change its meaning after the check.
  absl::StatusOr<std::vector<SocketAddress>> TargetsOf(const Address& address) const;
};

absl::Status NotARelayError();

// A socket that is yet to connect to `target`. Unless `is_for_owner`, a daemon on this machine can
// tell that the caller is not this one's user.
absl::StatusOr<UniqueFd> RelaySocketFor(const SocketAddress& target, bool is_for_owner);

}  // namespace planetrace
