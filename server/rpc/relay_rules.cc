#include "server/rpc/relay_rules.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>

#include "proto/base/status.h"
#include "server/rpc/socket_owner.h"

namespace planetrace {
namespace {

// False for IPv6, whose one loopback address leaves none to mark a connection with.
bool MarkAsRelayed(int fd, const SocketAddress& target) {
  sockaddr_in source{.sin_family = AF_INET};
  return target.family() == AF_INET &&
         inet_pton(AF_INET, kRelayedCallerAddress, &source.sin_addr) == 1 &&
         bind(fd, reinterpret_cast<const sockaddr*>(&source), sizeof source) == 0;
}

}  // namespace

absl::StatusOr<std::vector<SocketAddress>> RelayRules::ResolveAllowed(
    const Address& address) const {
  if (networks.empty()) return NotARelayError();
  ASSIGN_OR_RETURN(std::vector<SocketAddress> found, Resolve(address));
  std::erase_if(found, [this](const SocketAddress& one) {
    // Connecting to a wildcard reaches loopback, whichever network it seems to be in.
    return one.IsWildcard() || std::none_of(networks.begin(), networks.end(),
                                            [&](const Network& in) { return in.Contains(one); });
  });
  if (!found.empty()) return found;
  return absl::PermissionDeniedError(address.host + " is outside the networks of --relay-to");
}

absl::StatusOr<std::vector<SocketAddress>> RelayRules::TargetsOf(const Address& address) const {
  if (!ports.empty() && std::count(ports.begin(), ports.end(), address.port) == 0) {
    return absl::PermissionDeniedError(
        absl::StrCat("port ", address.port, " is not one of --relay-ports"));
  }
  return ResolveAllowed(address);
}

absl::Status NotARelayError() {
  return absl::PermissionDeniedError("this daemon does not relay: start it with --relay-to");
}

absl::StatusOr<UniqueFd> RelaySocketFor(const SocketAddress& target, bool is_for_owner) {
  UniqueFd fd(socket(target.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!fd.valid()) return absl::AbortedError(ErrnoError("cannot open a socket").message());
  if (target.IsLoopback() && !is_for_owner && !MarkAsRelayed(fd.get(), target)) {
    return absl::PermissionDeniedError(
        "only the daemon's own user is relayed to IPv6's loopback address: use 127.0.0.1");
  }
  const int on = 1;
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return fd;
}

}  // namespace planetrace
