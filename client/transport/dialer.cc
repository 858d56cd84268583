#include "client/transport/dialer.h"

#include <grpc/support/log.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "client/transport/grpc_route.h"
#include "client/transport/relay_tunnel.h"
#include "proto/base/address.h"
#include "proto/base/secrets.h"
#include "proto/profiler.grpc.pb.h"

namespace planetrace {
namespace {

// The hosts share a budget for data in flight. Each gets an equal part, within these limits.
constexpr size_t kWindowBudgetBytes = 64 << 20;
constexpr size_t kMinWindowBytes = 64 << 10;
constexpr size_t kMaxWindowBytes = 8 << 20;
constexpr absl::Duration kResolveTimeout = absl::Seconds(10);

// Null if the options do not ask for TLS.
absl::StatusOr<std::shared_ptr<const ClientTls>> LoadTls(const DialOptions& options) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError("--tls-cert and --tls-key go together");
  }
  if (!options.tls && (options.tls_ca + options.tls_cert + options.tls_name).empty()) {
    return nullptr;
  }
  ClientTls tls{.name = options.tls_name};
  ASSIGN_OR_RETURN(tls.files.ca, LoadPem(options.tls_ca));
  ASSIGN_OR_RETURN(tls.files.certificate, LoadPem(options.tls_cert));
  ASSIGN_OR_RETURN(tls.files.key, LoadPem(options.tls_key));
  tls.credentials = grpc::SslCredentials({.pem_root_certs = tls.files.ca,
                                          .pem_private_key = tls.files.key,
                                          .pem_cert_chain = tls.files.certificate});
  return std::make_shared<const ClientTls>(std::move(tls));
}

// A session records only a host's address. So that `fetch` checks a certificate against the same
// name as the capture did, that address reads "NAME@HOST:PORT" where the two differ.
void TakeTlsNameFromAddress(Target& target) {
  const size_t at = target.address.find('@');
  if (target.tunnel != nullptr || IsUnixAddress(target.address) || at == std::string::npos) return;
  target.tls_name = target.address.substr(0, at);
  target.address.erase(0, at + 1);
}

class GrpcDialer final : public Dialer {
 public:
  GrpcDialer(RouteOptions options, std::shared_ptr<GrpcRoute> relay)
      : options_(std::move(options)), relay_(std::move(relay)), hub_(NewRelayHub(relay_)) {}

  std::vector<LinkedHost> Dial(const std::vector<Target>& targets) override {
    const auto window_bytes =
        static_cast<int>(std::clamp(kWindowBudgetBytes / std::max<size_t>(targets.size(), 1),
                                    kMinWindowBytes, kMaxWindowBytes));
    std::vector<LinkedHost> hosts;
    for (Target target : targets) {
      if (absl::StartsWith(target.address, kXlaScheme)) {
        Target server{.address = target.address.substr(strlen(kXlaScheme))};
        if (relay_ != nullptr) server.tunnel = NewRelayTunnel(hub_, server.address);
        hosts.push_back({target, DialXlaServer(std::move(server))});
        continue;
      }
      std::string recorded = target.address;
      if (options_.tls != nullptr && options_.tls->name.empty() && target.tunnel == nullptr &&
          !target.tls_name.empty()) {
        recorded = absl::StrCat(target.tls_name, "@", target.address);
      }
      TakeTlsNameFromAddress(target);
      if (relay_ != nullptr && target.tunnel == nullptr) {
        target.tunnel = NewRelayTunnel(hub_, target.address);
      }
      RouteOptions options = options_;
      options.window_bytes = window_bytes;
      if (options.token.empty()) options.token = target.token;
      hosts.push_back({target, NewGrpcLink(target, std::move(options))});
      hosts.back().target.address = std::move(recorded);
    }
    return hosts;
  }

  absl::StatusOr<std::vector<std::string>> ResolveAll(const std::string& name) override {
    if (relay_ != nullptr) return ResolveAtRelay(name);
    ASSIGN_OR_RETURN(const Address address, ParseAddress(name, kDefaultPort));
    ASSIGN_OR_RETURN(const std::vector<SocketAddress> found, Resolve(address));
    std::vector<std::string> numbers;
    numbers.reserve(found.size());
    for (const SocketAddress& one : found) numbers.push_back(one.Numeric().ToString());
    return numbers;
  }

 private:
  absl::StatusOr<std::vector<std::string>> ResolveAtRelay(const std::string& name) {
    v1::ResolveRequest request;
    request.set_name(name);
    ASSIGN_OR_RETURN(const v1::ResolveResponse response,
                     relay_->Unary(&v1::Profiler::Stub::Resolve, request, kResolveTimeout));
    return std::vector<std::string>(response.addresses().begin(), response.addresses().end());
  }

  const RouteOptions options_;
  const std::shared_ptr<GrpcRoute> relay_;  // Null without --via.
  const std::shared_ptr<RelayHub> hub_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Dialer>> Dialer::Create(const DialOptions& options) {
  // gRPC's log lines would repeat, less clearly, what each host's reason says.
  if (Environment("GRPC_VERBOSITY").empty()) gpr_set_log_function([](gpr_log_func_args*) {});
  // Debian's Abseil checks the order of locks by default, and gRPC has dozens for each connection.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  RouteOptions route;
  ASSIGN_OR_RETURN(route.token, LoadToken(options.token_file));
  ASSIGN_OR_RETURN(route.tls, LoadTls(options));
  std::shared_ptr<GrpcRoute> relay;
  if (!options.via.empty()) {
    ASSIGN_OR_RETURN(const Address address, ParseAddress(options.via, kDefaultPort));
    RouteOptions to_relay = route;
    if (options.via_no_tls) to_relay.tls = nullptr;
    relay = std::make_shared<GrpcRoute>(
        options.via == "local" ? LocalTarget() : Target{address.ToString()}, std::move(to_relay));
  }
  return std::make_unique<GrpcDialer>(std::move(route), std::move(relay));
}

}  // namespace planetrace
