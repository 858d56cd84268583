#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "proto/base/file.h"

namespace planetrace {

struct Address {
  std::string host;  // A name or a number, without brackets.
  int port = 0;

  std::string ToString() const;
};

// "host", "host:port", "::1", "[::1]" or "[::1]:port".
absl::StatusOr<Address> ParseAddress(absl::string_view text, int default_port);

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  static SocketAddress From(const sockaddr* address);
  static absl::StatusOr<SocketAddress> OfUnixPath(const std::string& path);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  // Four bytes for IPv4, also when it is mapped into IPv6, and otherwise sixteen.
  absl::string_view IpBytes() const;
  bool IsLoopback() const;
  bool IsWildcard() const;
  Address Numeric() const;
};

absl::StatusOr<std::vector<SocketAddress>> Resolve(const Address& address);

// True if the name resolves to loopback addresses alone.
bool IsLoopback(const Address& address);

absl::StatusOr<UniqueFd> ListenOnUnixSocket(const std::string& path, int type);

// False once the other end is gone.
bool SendAll(int fd, absl::string_view data);

// A range of IP addresses such as "10.0.0.0/8". A bare address is a range of one.
class Network {
 public:
  static absl::StatusOr<Network> Parse(absl::string_view text);
  bool Contains(const SocketAddress& address) const;

 private:
  std::string bytes_;
  size_t prefix_bits_ = 0;
};

}  // namespace planetrace
