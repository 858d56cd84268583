#include "server/rpc/rpc_servers.h"

#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <chrono>
#include <map>
#include <tuple>

#include "proto/base/status.h"
#include "proto/base/text.h"
#include "server/log.h"
#include "server/rpc/profiler_service.h"
#include "server/rpc/socket_owner.h"
#include "server/rpc/tensorflow_service.h"

namespace planetrace {
namespace {

constexpr size_t kMaxLocalUsers = 256;
constexpr int kMaxCallsAtOnce = 4096;  // For each server. Relayed connections do not count.
constexpr int kMaxRequestBytes = 1 << 20;
constexpr auto kShutdownGrace = std::chrono::seconds(3);

struct RunningServer {
  std::unique_ptr<grpc::Service> service;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;  // For TCP.
};

// A listener, then the description, the refusal and the reader of an access policy.
using ServerKey =
    std::tuple<const TcpListener*, std::string, std::string, std::optional<Credentials>>;

// A stranger can cause these, so there is at most one a second.
void LogForGrpc(gpr_log_func_args* entry) {
  static LogLimiter limiter(absl::Seconds(1));
  if (limiter.IsDue()) Log(Severity::kWarning, "grpc", {{"text", entry->message}});
}

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const TcpListener& listener) {
  if (listener.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      listener.client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                 : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = listener.client_ca;
  options.pem_key_cert_pairs.push_back({listener.key, listener.certificate});
  return grpc::SslServerCredentials(options);
}

class GrpcServers final : public RpcServers {
 public:
  explicit GrpcServers(Backend backend) : backend_(std::move(backend)) {
    if (Environment("GRPC_VERBOSITY").empty()) gpr_set_log_function(LogForGrpc);
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    // gRPC opens its own descriptors with its first server, and aborts if there are none by then.
    ServerFor(nullptr, PolicyForPeer({getpid(), geteuid(), getegid()}), Protocol::kPlanetrace);
  }

  ~GrpcServers() override {
    const auto deadline = std::chrono::system_clock::now() + kShutdownGrace;
    for (auto& [key, running] : servers_) running.server->Shutdown(deadline);
  }

  absl::Status Configure(Protocol protocol, const TcpListener& listener) override {
    listeners_[protocol] = listener;
    if (listener.certificate.empty()) return absl::OkStatus();
    // gRPC says whether it can use credentials only when it opens a port with them.
    grpc::ServerBuilder builder;
    builder.AddListeningPort("unix-abstract:planetrace-" + RandomId(), CredentialsOf(listener));
    if (Build(builder, {.refusal = absl::UnavailableError("")}, protocol).server != nullptr) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(
        absl::StrCat("cannot listen on ", listener.address.ToString(),
                     ": check that --tls-key has no passphrase and belongs to --tls-cert"));
  }

  void AdoptTcp(UniqueFd connection, Protocol protocol) override {
    const TcpListener& listener = listeners_.at(protocol);
    AccessPolicy policy = listener.policy;
    if (listener.asks_kernel) {
      const absl::StatusOr<uid_t> uid = UserOfPeer(connection.get());
      policy = uid.ok() ? PolicyForUser(*uid) : AccessPolicy{.refusal = uid.status()};
      policy.pod = listener.policy.pod;
    }
    if (const RunningServer* running = ServerFor(&listener, policy, protocol)) {
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
      parameters.fd = connection.Release();
      running->acceptor->HandleNewConnection(&parameters);
    }
  }

  void AdoptUnix(UniqueFd connection, const ucred& peer) override {
    if (const RunningServer* running =
            ServerFor(nullptr, PolicyForPeer(peer), Protocol::kPlanetrace)) {
      grpc::AddInsecureChannelFromFd(running->server.get(), connection.Release());
    }
  }

 private:
  // A call cannot learn its connection's user from gRPC, so each user of each listener has a
  // server. `listener` is null for the Unix socket.
  const RunningServer* ServerFor(const TcpListener* listener, const AccessPolicy& policy,
                                 Protocol protocol) {
    const ServerKey key(listener, policy.description, policy.refusal.message(), policy.reader);
    if (const auto found = servers_.find(key); found != servers_.end()) return &found->second;
    const bool is_other_user = policy.only_uid && policy.only_uid != geteuid();
    grpc::ServerBuilder builder;
    decltype(RunningServer::acceptor) acceptor;
    if (listener != nullptr) {
      acceptor = builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
          CredentialsOf(*listener));
      // Frees the threads of clients that vanished.
      builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
      builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
    }
    RunningServer made;
    if (!is_other_user || other_users_[listener] < kMaxLocalUsers) {
      made = Build(builder, policy, protocol);
    }
    if (made.server == nullptr) {
      static LogLimiter limiter(absl::Seconds(1));
      if (!limiter.IsDue()) return nullptr;
      Log(Severity::kWarning, "cannot serve one more user",
          {{"uid", absl::StrCat(policy.only_uid.value_or(geteuid()))}});
      return nullptr;
    }
    made.acceptor = std::move(acceptor);
    other_users_[listener] += is_other_user ? 1 : 0;
    return &(servers_[key] = std::move(made));
  }

  RunningServer Build(grpc::ServerBuilder& builder, AccessPolicy policy, Protocol protocol) const {
    const bool is_own = protocol == Protocol::kPlanetrace;
    RunningServer running{.service = (is_own ? NewProfilerService : NewTensorFlowService)(
                              backend_, std::move(policy))};
    builder.RegisterService(running.service.get());
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxCallsAtOnce));
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    builder.SetMaxSendMessageSize(is_own ? kMaxRpcMessageBytes : INT_MAX);
    // Nothing sent here is compressed, and a small message must not inflate to a huge one.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
    running.server = builder.BuildAndStart();
    return running;
  }

  const Backend backend_;
  std::map<Protocol, TcpListener> listeners_;
  std::map<ServerKey, RunningServer> servers_;
  std::map<const TcpListener*, size_t> other_users_;
};

}  // namespace

std::unique_ptr<RpcServers> RpcServers::Create(Backend backend) {
  return std::make_unique<GrpcServers>(std::move(backend));
}

}  // namespace planetrace
