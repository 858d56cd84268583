#include "server/rpc/relay_rules.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>

#include "proto/base/contract.h"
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
  if (networks.empty()) {
    return absl::PermissionDeniedError("this daemon does not relay: start it with --relay-to");
  }
  ASSIGN_OR_RETURN(std::vector<SocketAddress> found, Resolve(address));
  std::erase_if(found, [this](const SocketAddress& one) {
    // Connecting to a wildcard reaches loopback, whichever network it seems to be in.
    return one.IsWildcard() || std::none_of(networks.begin(), networks.end(),
                                            [&](const Network& in) { return in.Contains(one); });
  });
  if (!found.empty()) return found;
  return absl::PermissionDeniedError(address.host + " is outside the networks of --relay-to");
}

absl::StatusOr<UniqueFd> RelayRules::Connect(const std::string& address, bool is_for_owner) const {
  ASSIGN_OR_RETURN(const Address parsed, ParseAddress(address, kDefaultPort));
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> allowed, ResolveAllowed(parsed));
  if (!ports.empty() && std::count(ports.begin(), ports.end(), parsed.port) == 0) {
    return absl::PermissionDeniedError(
        absl::StrCat("port ", parsed.port, " is not one of --relay-ports"));
  }
  int error = 0;
  for (const SocketAddress& one : allowed) {
    UniqueFd fd(socket(one.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (fd.valid() && one.IsLoopback() && !is_for_owner && !MarkAsRelayed(fd.get(), one)) continue;
    const timeval patience{.tv_sec = 5};  // For connecting as well as sending.
    const int on = 1;
    setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (connect(fd.get(), one.get(), one.size) == 0) return fd;
    error = errno == EINPROGRESS ? ETIMEDOUT : errno;
  }
  if (error == 0) {
    return absl::PermissionDeniedError(
        "only the daemon's own user is relayed to IPv6's loopback address: use 127.0.0.1");
  }
  return absl::AbortedError(ErrnoError("cannot connect to " + address, error).message());
}

}  // namespace planetrace
