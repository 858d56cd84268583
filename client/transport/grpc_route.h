// The gRPC side of the links. Only the files of this folder that speak gRPC include this.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>

#include <atomic>
#include <memory>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/discovery/target.h"
#include "client/transport/connection_errors.h"
#include "client/transport/host_link.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"

namespace planetrace {

struct ClientTls {
  TlsFiles files;
  std::shared_ptr<grpc::ChannelCredentials> credentials;  // Made from `files`.
  std::string name;  // The name in all servers' certificates. Empty: each has its own.
};

struct RouteOptions {
  ServerKind kind = ServerKind::kDaemon;
  std::string token;
  std::shared_ptr<const ClientTls> tls;  // Null: no TLS.
  int window_bytes = 8 << 20;            // How much each stream may have in flight.
  int max_response_bytes = kMaxRpcMessageBytes;
};

struct SharedChannel {
  std::shared_ptr<grpc::Channel> channel;
  bool is_private = false;  // The whole way is encrypted or loopback.
  std::string token;        // Empty if none may be sent this way.
};

// The connection to one server, and the calls that run on it. It connects on the first call, and
// again after a network fault. Errors are worded for the user, as HostLink's are. The tasks are for
// one EventLoop; any thread may call the rest.
class GrpcRoute {
 public:
  // Makes the call on the channel, with the context that was passed along with it.
  using CallBody = absl::FunctionRef<grpc::Status(const std::shared_ptr<grpc::Channel>&)>;
  using TaskBody = absl::FunctionRef<Task<grpc::Status>(const std::shared_ptr<grpc::Channel>&,
                                                        grpc::ClientContext&)>;

  GrpcRoute(Target target, RouteOptions options);

  // Runs a call of grpc_calls.h. Without a deadline, `body` returns DEADLINE_EXCEEDED if the server
  // has been silent for `timeout`.
  Task<absl::Status> Run(absl::Duration timeout, bool has_deadline, TaskBody body);
  // The same for CallUnary.
  Task<absl::Status> Ask(std::string method, const google::protobuf::MessageLite& request,
                         google::protobuf::MessageLite& response, absl::Duration timeout,
                         v1::ClockSample* trip = nullptr);
  // As HostLink::Ping.
  Task<absl::Status> Ping(absl::Duration timeout);

  // Blocks for a call that must end within `timeout`. `context` gets the token if the route is
  // private.
  absl::Status Call(grpc::ClientContext& context, absl::Duration timeout, CallBody body);

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Unary(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                              Response*),
                                 const Request& request, absl::Duration timeout) {
    grpc::ClientContext context;
    Response response;
    RETURN_IF_ERROR(Call(context, timeout, [&](const std::shared_ptr<grpc::Channel>& channel) {
      return (Stub(channel).*method)(&context, request, &response);
    }));
    return response;
  }

  // Ends the calls that are running now. It never waits for the network.
  void CancelCalls();

  // Has the next call make a new connection.
  void Redial();

  // For calls that the caller runs and explains by itself. It may wait for a name server.
  absl::StatusOr<SharedChannel> ShareChannel();
  const Target& target() const { return target_; }

 private:
  struct Connection {
    std::shared_ptr<grpc::Channel> channel;
    Endpoint endpoint;
    bool is_private = false;
  };

  using SharedConnection = std::shared_ptr<const Connection>;
  // A call, from when it has a connection until its outcome is known.
  struct Attempt {
    SharedConnection connection;
    absl::Duration timeout;
    int64_t began_ns = 0;
    uint64_t cancellations = 0;
  };

  SharedConnection connection();
  absl::StatusOr<SharedConnection> Connect();
  Task<absl::StatusOr<SharedConnection>> ConnectWithoutBlocking();
  absl::StatusOr<Connection> NewConnection() const;
  bool MayAuthorize(const Connection& connection) const;
  Attempt BeginCall(SharedConnection connection, grpc::ClientContext& context,
                    absl::Duration timeout, bool has_deadline);
  void EndCall(grpc::ClientContext& context);
  Task<absl::Status> Explain(const Attempt& attempt, const grpc::Status& status);
  void Drop(const SharedConnection& connection);
  Task<absl::Status> TunnelError();
  absl::Status CutOffError() const;
  absl::Status ServerError(const Connection& connection, const grpc::Status& status) const;

  const Target target_;
  const RouteOptions options_;

  // Held while a name is resolved or a tunnel opens, which can take seconds.
  absl::Mutex opening_mutex_;
  bool is_task_opening_ = false;
  // The daemon's latest, if the target has a `proof_port`. Only tasks use it, so it needs no lock.
  std::string challenge_;
  absl::Mutex connection_mutex_;
  SharedConnection connection_ ABSL_GUARDED_BY(connection_mutex_);

  absl::Mutex calls_mutex_;
  std::set<grpc::ClientContext*> running_calls_ ABSL_GUARDED_BY(calls_mutex_);
  std::atomic<uint64_t> cancellations_ = 0;  // How often CancelCalls was called.
};

std::unique_ptr<HostLink> NewGrpcLink(Target target, RouteOptions options);

// The target's address is without "xla://".
std::unique_ptr<HostLink> DialXlaServer(Target target);

}  // namespace planetrace
