// One host's place on the network: its listener, its connections, and what goes wrong with them.
#pragma once

#include <event2/event.h>

#include <list>
#include <memory>

#include "server/rpc/rpc_servers.h"
#include "tests/fleet/delay_line.h"

namespace planetrace::fleet {

// As TCP counts them: with HTTP/2's framing, and without the headers of TCP and IP.
struct Traffic {
  uint64_t connections = 0;
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
};

// It is for the thread of its loop.
class HostPort {
 public:
  struct Link {
    absl::Duration round_trip;
    bool may_freeze = false;
  };

  HostPort(event_base* loop, UniqueFd listener, RpcServers& servers, Link link);

  // Closes every connection, and refuses new ones.
  void Die();
  // Keeps every connection open, takes new ones, and answers on none.
  void Freeze();
  // Closes the connections that their clients have left.
  void ForgetEnded();
  void AddTrafficTo(Traffic& total) const;

 private:
  struct Connection {
    UniqueFd socket;  // A copy of the one that is served, to count its bytes and to end it.
    std::unique_ptr<DelayLine> line;
  };

  void Accept();

  event_base* const loop_;
  RpcServers& servers_;
  const Link link_;
  UniqueFd listener_;
  std::unique_ptr<event, void (*)(event*)> accepting_;
  bool is_frozen_ = false;
  std::list<Connection> connections_;
  Traffic past_;  // Of those that have ended.
};

}  // namespace planetrace::fleet
