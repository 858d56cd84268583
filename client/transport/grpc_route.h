// The gRPC side of the links. Only the files that speak gRPC include this.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>

#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/discovery/target.h"
#include "client/transport/host_link.h"
#include "proto/base/address.h"
#include "proto/base/contract.h"

namespace planetrace {

struct ClientCredentials {
  std::string token;
  std::shared_ptr<grpc::ChannelCredentials> tls;  // Null: no TLS.
  std::string tls_name;
};

// The way to one daemon: its channel, its credentials, and what its errors mean.
class GrpcRoute {
 public:
  // `window_bytes` is how much each stream may have in flight.
  GrpcRoute(Target target, ClientCredentials credentials, int window_bytes,
            int max_answer_bytes = kMaxRpcMessageBytes);

  // Gives `context` the token, if that is safe, and a deadline, if `timeout` is finite.
  absl::StatusOr<std::shared_ptr<grpc::Channel>> Begin(grpc::ClientContext& context,
                                                       absl::Duration timeout);
  // Words the outcome of a call for the user. After a network fault the next call dials afresh.
  absl::Status End(const grpc::Status& status, absl::Duration timeout);

  // Has the next call make a new connection.
  void Redial();

  // Whether the way is encrypted or loopback.
  bool IsPrivate();
  const Target& target() const { return target_; }

 private:
  absl::Status Connect();
  std::string ExplainSilence() const;
  std::string ExplainUnavailable(const std::string& detail) const;

  const Target target_;
  const ClientCredentials credentials_;
  const int window_bytes_;
  const int max_answer_bytes_;
  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
  std::vector<SocketAddress> dialled_;  // Over TCP, with no tunnel in between.
  bool is_private_ = false;
};

std::unique_ptr<HostLink> NewGrpcLink(std::unique_ptr<GrpcRoute> route);

// Its address is without the scheme.
std::unique_ptr<HostLink> DialXlaServer(Target target);

// Reaches `address` through the daemon at the end of `relay`.
std::shared_ptr<Tunnel> NewRelayTunnel(std::shared_ptr<GrpcRoute> relay, std::string address);

}  // namespace planetrace
