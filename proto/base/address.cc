#include "proto/base/address.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "proto/base/status.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

// The address's bytes, or nothing if `text` is not a numeric address.
std::string ParseIp(const std::string& text) {
  char bytes[sizeof(in6_addr)];
  if (inet_pton(AF_INET, text.c_str(), bytes) == 1) return {bytes, sizeof(in_addr)};
  if (inet_pton(AF_INET6, text.c_str(), bytes) == 1) return {bytes, sizeof(in6_addr)};
  return "";
}

}  // namespace

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<Address> ParseAddress(absl::string_view text, int default_port) {
  static const LazyRE2 kNamed = {R"((\w[\w.-]{0,252})(?::(\d+))?)"};
  static const LazyRE2 kBracketed = {R"(\[([[:xdigit:].]*:[[:xdigit:]:.]+(?:%\w+)?)\](?::(\d+))?)"};
  const std::string typed(absl::StripAsciiWhitespace(text));
  Address address{.port = default_port};
  std::string port;
  if (!ParseIp(typed).empty()) {
    address.host = typed;
  } else if (!RE2::FullMatch(typed, *kNamed, &address.host, &port) &&
             !RE2::FullMatch(typed, *kBracketed, &address.host, &port)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "'", typed.substr(0, 300), "' is not an address: write HOST, HOST:PORT or [IPV6]:PORT"));
  }
  if (!port.empty() && (!absl::SimpleAtoi(port, &address.port) || address.port > 65535)) {
    return absl::InvalidArgumentError(absl::StrCat("the port of '", typed, "' is past 65535"));
  }
  return address;
}

SocketAddress SocketAddress::From(const sockaddr* address) {
  SocketAddress copy;
  copy.size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&copy.storage, address, copy.size);
  return copy;
}

absl::StatusOr<SocketAddress> SocketAddress::OfUnixPath(const std::string& path) {
  SocketAddress address{.size = sizeof(sockaddr_un)};
  auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
  if (path.size() >= sizeof local->sun_path) {
    return absl::InvalidArgumentError(
        absl::StrCat("the socket path ", path, " is longer than the system's limit of ",
                     sizeof local->sun_path - 1, " bytes: choose a shorter runtime folder"));
  }
  local->sun_family = AF_UNIX;
  path.copy(local->sun_path, path.size());
  return address;
}

absl::string_view SocketAddress::IpBytes() const {
  if (family() == AF_INET) {
    const in_addr& ip = reinterpret_cast<const sockaddr_in*>(&storage)->sin_addr;
    return {reinterpret_cast<const char*>(&ip), sizeof ip};
  }
  const in6_addr& ip = reinterpret_cast<const sockaddr_in6*>(&storage)->sin6_addr;
  const absl::string_view bytes(reinterpret_cast<const char*>(&ip), sizeof ip);
  return IN6_IS_ADDR_V4MAPPED(&ip) ? bytes.substr(12) : bytes;
}

bool SocketAddress::IsLoopback() const {
  const absl::string_view ip = IpBytes();
  return ip.size() == 4 ? ip[0] == 127 : ip == ParseIp("::1");
}

bool SocketAddress::IsWildcard() const {
  return IpBytes().find_first_not_of('\0') == absl::string_view::npos;
}

Address SocketAddress::Numeric() const {
  char host[NI_MAXHOST] = "";
  char port[NI_MAXSERV] = "0";
  getnameinfo(get(), size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
  return {host, std::stoi(port)};
}

absl::StatusOr<std::vector<SocketAddress>> Resolve(const Address& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &list);
  if (error != 0) {
    return absl::NotFoundError(
        absl::StrCat("cannot resolve ", address.host, ": ", gai_strerror(error)));
  }
  std::vector<SocketAddress> found;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    found.push_back(SocketAddress::From(entry->ai_addr));
  }
  freeaddrinfo(list);
  return found;
}

bool IsLoopback(const Address& address) {
  const auto found = Resolve(address);
  return found.ok() && std::all_of(found->begin(), found->end(),
                                   [](const SocketAddress& one) { return one.IsLoopback(); });
}

absl::StatusOr<UniqueFd> ListenOnUnixSocket(const std::string& path, int type) {
  ASSIGN_OR_RETURN(const SocketAddress address, SocketAddress::OfUnixPath(path));
  UniqueFd fd(socket(AF_UNIX, type, 0));
  unlink(path.c_str());
  if (!fd.valid() || fcntl(fd.get(), F_SETFD, FD_CLOEXEC) != 0 ||
      bind(fd.get(), address.get(), address.size) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    return ErrnoError("cannot listen on " + path);
  }
  return fd;
}

bool SendAll(int fd, absl::string_view data) {
  while (!data.empty()) {
    const ssize_t sent = send(fd, data.data(), data.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) data.remove_prefix(sent);
  }
  return true;
}

absl::StatusOr<Network> Network::Parse(absl::string_view text) {
  const std::vector<std::string> parts =
      absl::StrSplit(absl::StripAsciiWhitespace(text), absl::MaxSplits('/', 1));
  Network network;
  network.bytes_ = ParseIp(parts[0]);
  network.prefix_bits_ = network.bytes_.size() * 8;
  if (network.bytes_.empty() ||
      (parts.size() == 2 && !absl::SimpleAtoi(parts[1], &network.prefix_bits_)) ||
      network.prefix_bits_ > network.bytes_.size() * 8) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", text, "' is not a network: write it like 10.0.0.0/8 or fd00::/64"));
  }
  return network;
}

bool Network::Contains(const SocketAddress& address) const {
  const absl::string_view ip = address.IpBytes();
  if (ip.size() != bytes_.size()) return false;
  for (size_t bit = 0; bit < prefix_bits_; ++bit) {
    if (((ip[bit / 8] ^ bytes_[bit / 8]) & (0x80 >> (bit % 8))) != 0) return false;
  }
  return true;
}

}  // namespace planetrace
