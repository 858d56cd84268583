// The daemon's gRPC servers, without gRPC's headers.
#pragma once

#include <sys/socket.h>

#include <memory>

#include "absl/status/statusor.h"
#include "proto/base/file.h"
#include "server/capture/coordinator.h"
#include "server/rpc/access.h"
#include "server/rpc/peer_clock.h"
#include "server/rpc/relay_rules.h"

namespace planetrace {

// What every listener serves.
struct Backend {
  Coordinator* coordinator = nullptr;
  const PeerClockServer* peer_clock = nullptr;  // Null without --peer-listen.
  RelayRules relay;
  // For TensorFlow's clients.
  std::filesystem::path scratch_folder;
  uint64_t max_reply_bytes = 0;
};

enum class Protocol { kPlanetrace, kTensorFlow };

// For one thread. Destroying it lets running calls finish briefly, then ends them.
class RpcServers {
 public:
  static std::unique_ptr<RpcServers> Create(Backend backend);
  virtual ~RpcServers() = default;

  // Once for each protocol, before its first connection. Fails if the TLS files are of no use.
  virtual absl::Status Configure(Protocol protocol, const TcpListener& listener) = 0;
  // Serves a non-blocking connection. The daemon accepts these itself, since gRPC would stop
  // listening for good the first time that it runs out of descriptors.
  virtual void AdoptTcp(UniqueFd connection, Protocol protocol) = 0;
  // Serves a non-blocking connection from the Unix socket with the rights of `peer`.
  virtual void AdoptUnix(UniqueFd connection, const ucred& peer) = 0;
};

}  // namespace planetrace
