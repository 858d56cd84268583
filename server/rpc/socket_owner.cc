#include "server/rpc/socket_owner.h"

#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/nsfs.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <cstring>
#include <fstream>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "proto/base/address.h"
#include "proto/base/status.h"
#include "server/counters/kernel_files.h"

namespace planetrace {
namespace {

struct ConnectionEnds {
  SocketAddress peer;
  SocketAddress own;
};

struct SocketRecord {
  uid_t uid = 0;
  uint64_t inode = 0;
};

// The port is in the same place for both families. It stays in network order.
uint16_t PortOf(const SocketAddress& address) {
  return reinterpret_cast<const sockaddr_in*>(address.get())->sin_port;
}

// See sock_diag(7). A question about IPv4 also finds an IPv6 socket with a mapped address.
std::optional<SocketRecord> AskSockDiag(const ConnectionEnds& ends) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question{};
  question.header = {.nlmsg_len = sizeof question,
                     .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                     .nlmsg_flags = NLM_F_REQUEST};
  question.body.sdiag_family = ends.peer.IpBytes().size() == sizeof(in_addr) ? AF_INET : AF_INET6;
  question.body.sdiag_protocol = IPPROTO_TCP;
  question.body.idiag_states = ~0U;
  inet_diag_sockid& id = question.body.id;
  id.idiag_sport = PortOf(ends.peer);
  id.idiag_dport = PortOf(ends.own);
  ends.peer.IpBytes().copy(reinterpret_cast<char*>(id.idiag_src), sizeof id.idiag_src);
  ends.own.IpBytes().copy(reinterpret_cast<char*>(id.idiag_dst), sizeof id.idiag_dst);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const UniqueFd kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  // With no such connection, the kernel answers with a listener on that port, if there is one.
  if (send(kernel.get(), &question, sizeof question, 0) != sizeof question ||
      recv(kernel.get(), &answer, sizeof answer, MSG_DONTWAIT) != sizeof answer ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY ||
      answer.body.id.idiag_dport != id.idiag_dport) {
    return std::nullopt;
  }
  return SocketRecord{answer.body.idiag_uid, answer.body.idiag_inode};
}

// Such as "0100007F:1D07": the address in words of this machine's byte order, then the port.
std::string InProcNotation(const SocketAddress& address, bool as_ipv6) {
  std::string bytes(address.IpBytes());
  if (as_ipv6 && bytes.size() == sizeof(in_addr))
    bytes.insert(0, std::string(10, '\0') + "\xff\xff");
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, bytes.data() + at, sizeof word);
    absl::StrAppendFormat(&text, "%08X", word);
  }
  return absl::StrFormat("%s:%04X", text, ntohs(PortOf(address)));
}

// Slower, since it lists every socket, but sandboxes and small kernels have no sock_diag.
std::optional<SocketRecord> SearchProcNet(const ConnectionEnds& ends) {
  enum Column { kLocal = 1, kRemote = 2, kUid = 7, kInode = 9 };
  for (const bool is_ipv6 : {false, true}) {
    const std::string local = InProcNotation(ends.peer, is_ipv6);
    const std::string remote = InProcNotation(ends.own, is_ipv6);
    std::ifstream table(is_ipv6 ? "/proc/self/net/tcp6" : "/proc/self/net/tcp");
    for (std::string line; std::getline(table, line);) {
      const std::vector<absl::string_view> cells = absl::StrSplit(line, ' ', absl::SkipEmpty());
      SocketRecord record;
      if (cells.size() > kInode && cells[kLocal] == local && cells[kRemote] == remote &&
          absl::SimpleAtoi(cells[kUid], &record.uid) &&
          absl::SimpleAtoi(cells[kInode], &record.inode)) {
        return record;
      }
    }
  }
  return std::nullopt;
}

// Whether the uid may stand for any user who has no number in our user namespace.
bool MayBeUnmapped(uid_t uid) {
  if (uid != OverflowUid()) return false;
  uint64_t mapped = 0;
  std::ifstream ranges("/proc/self/uid_map");
  for (uint64_t inside = 0, outside = 0, count = 0; ranges >> inside >> outside >> count;) {
    mapped += count;
  }
  return mapped < UINT32_MAX;
}

// The kernel refuses to name the owner of a network namespace if that lies above our own.
bool IsNetworkOfOwnUserNamespace() {
  const UniqueFd network(open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC));
  return UniqueFd(ioctl(network.get(), NS_GET_USERNS)).valid();
}

absl::Status UnknownCaller(absl::string_view why) {
  return absl::PermissionDeniedError(
      absl::StrCat("the daemon cannot tell which user is calling, since ", why,
                   ": use its Unix socket, or start it with --token-file"));
}

}  // namespace

absl::StatusOr<uid_t> UserOfPeer(int connection) {
  ConnectionEnds ends;
  if (getpeername(connection, ends.peer.get(), &ends.peer.size) != 0 ||
      getsockname(connection, ends.own.get(), &ends.own.size) != 0) {
    return UnknownCaller("the connection has ended");
  }
  if (Network::Parse(kRelayedCallerAddress)->Contains(ends.peer)) {
    return UnknownCaller("a relay calls on behalf of someone else");
  }
  std::optional<SocketRecord> record = AskSockDiag(ends);
  if (!record) record = SearchProcNet(ends);
  // A socket that its owner has closed lingers with no inode, and may then show uid 0.
  if (!record || record->inode == 0) {
    return UnknownCaller("the kernel knows no owner of the caller's socket");
  }
  if (!MayBeUnmapped(record->uid)) return record->uid;
  // From outside a pod, only the machine's root and the pod's owner can enter its network. That is
  // where `kubectl port-forward` comes from. A network that is shared with the machine is open to
  // all of its users.
  if (IsNetworkOfOwnUserNamespace()) return 0;
  return UnknownCaller("the caller is outside the daemon's user namespace");
}

}  // namespace planetrace
