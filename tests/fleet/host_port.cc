#include "tests/fleet/host_port.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

namespace planetrace::fleet {
namespace {

void CountTraffic(int socket, Traffic& total) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  ++total.connections;
  total.sent_bytes += info.tcpi_bytes_sent - info.tcpi_bytes_retrans;
  total.received_bytes += info.tcpi_bytes_received;
}

}  // namespace

HostPort::HostPort(event_base* loop, UniqueFd listener, RpcServers& servers, Link link)
    : loop_(loop),
      servers_(servers),
      link_(link),
      listener_(std::move(listener)),
      accepting_(event_new(
                     loop, listener_.get(), EV_READ | EV_PERSIST,
                     [](int, short, void* port) { static_cast<HostPort*>(port)->Accept(); }, this),
                 event_free) {
  event_add(accepting_.get(), nullptr);
}

void HostPort::Accept() {
  UniqueFd served(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!served.valid()) return;
  Connection& connection = connections_.emplace_back(Connection{UniqueFd(dup(served.get()))});
  int pair[2];
  if (!is_frozen_ && (link_.round_trip > absl::ZeroDuration() || link_.may_freeze) &&
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) == 0) {
    connection.line = std::make_unique<DelayLine>(loop_, std::move(served), UniqueFd(pair[0]),
                                                  link_.round_trip / 2);
    served = UniqueFd(pair[1]);
  }
  if (!is_frozen_) servers_.AdoptTcp(std::move(served), Protocol::kPlanetrace);
}

void HostPort::ForgetEnded() {
  connections_.remove_if([this](const Connection& connection) {
    pollfd state{.fd = connection.socket.get(), .events = POLLRDHUP};
    if (poll(&state, 1, 0) != 1) return false;
    CountTraffic(connection.socket.get(), past_);
    return true;
  });
}

void HostPort::Die() {
  accepting_.reset();
  listener_ = UniqueFd();
  for (const Connection& connection : connections_) shutdown(connection.socket.get(), SHUT_RDWR);
  ForgetEnded();
}

void HostPort::Freeze() {
  is_frozen_ = true;
  for (const Connection& connection : connections_) {
    if (connection.line != nullptr) connection.line->Freeze();
  }
}

void HostPort::AddTrafficTo(Traffic& total) const {
  total.connections += past_.connections;
  total.sent_bytes += past_.sent_bytes;
  total.received_bytes += past_.received_bytes;
  for (const Connection& connection : connections_) CountTraffic(connection.socket.get(), total);
}

}  // namespace planetrace::fleet
