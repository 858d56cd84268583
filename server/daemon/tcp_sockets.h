#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "proto/base/address.h"

namespace planetrace {

struct TcpSockets {
  std::vector<UniqueFd> listeners;  // They do not block.
  int port = 0;
};

// Listens on all that the name resolves to, on one port. A wildcard stands for IPv4 and IPv6 alike.
absl::StatusOr<TcpSockets> ListenOnTcp(const Address& address);

}  // namespace planetrace
