#include "server/daemon/tcp_sockets.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <set>

#include "proto/base/status.h"

namespace planetrace {
namespace {

// Returns errno, or 0.
int AddListener(SocketAddress address, TcpSockets& sockets) {
  // The port is in the same place for both families.
  reinterpret_cast<sockaddr_in*>(address.get())->sin_port = htons(sockets.port);
  UniqueFd fd(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid()) return errno;
  const int on = 1;
  const int off = 0;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);  // Connections inherit it.
  if (address.family() == AF_INET6) {
    setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  }
  if (bind(fd.get(), address.get(), address.size) != 0 || listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), address.get(), &address.size) != 0) {
    return errno;
  }
  sockets.port = address.Numeric().port;
  sockets.listeners.push_back(std::move(fd));
  return 0;
}

}  // namespace

absl::StatusOr<TcpSockets> ListenOnTcp(const Address& address) {
  ASSIGN_OR_RETURN(std::vector<SocketAddress> found, Resolve(address));
  const bool is_wildcard = found[0].IsWildcard();
  if (is_wildcard) {
    const sockaddr_in6 both{.sin6_family = AF_INET6};
    const sockaddr_in ipv4{.sin_family = AF_INET};
    found = {SocketAddress::From(reinterpret_cast<const sockaddr*>(&both)),
             SocketAddress::From(reinterpret_cast<const sockaddr*>(&ipv4))};
  }
  TcpSockets sockets{.port = address.port};
  std::set<absl::string_view> seen;
  int error = 0;
  for (const SocketAddress& one : found) {
    if (!seen.insert(one.IpBytes()).second) continue;
    error = AddListener(one, sockets);
    if (error == 0 && is_wildcard) break;
    // "localhost" also resolves to ::1 on a machine that has no IPv6.
    if (error != 0 && error != EAFNOSUPPORT && error != EADDRNOTAVAIL) {
      sockets.listeners.clear();
      break;
    }
  }
  if (sockets.listeners.empty()) return ErrnoError("cannot listen on " + address.ToString(), error);
  return sockets;
}

}  // namespace planetrace
