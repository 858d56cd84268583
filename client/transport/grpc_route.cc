#include "client/transport/grpc_route.h"

#include <fcntl.h>
#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>
#include <poll.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "client/transport/dialer.h"
#include "proto/base/address.h"
#include "proto/base/contract.h"
#include "proto/base/secrets.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/profiler.grpc.pb.h"

namespace planetrace {
namespace {

constexpr size_t kWindowBudgetBytes = 64 << 20;
constexpr size_t kMinWindowBytes = 64 << 10;
constexpr size_t kMaxWindowBytes = 8 << 20;
constexpr absl::Duration kResolveTimeout = absl::Seconds(10);

struct Destination {
  std::string uri;
  bool is_local = true;
  std::vector<SocketAddress> addresses;
};

// The kernel completes a connection even for a program that never gets round to accepting it.
bool AcceptsConnections(const SocketAddress& address) {
  constexpr int kPatienceMs = 300;
  const UniqueFd fd(socket(address.family(), SOCK_STREAM, 0));
  if (fcntl(fd.get(), F_SETFL, O_NONBLOCK) != 0) return false;
  if (connect(fd.get(), address.get(), address.size) == 0) return true;
  pollfd wait{.fd = fd.get(), .events = POLLOUT};
  return errno == EINPROGRESS && poll(&wait, 1, kPatienceMs) == 1 && wait.revents == POLLOUT;
}

// Resolves here, as ssh does, so that the addresses judged to be loopback are the ones dialled.
absl::StatusOr<Destination> DestinationOf(const std::string& text) {
  if (IsUnixAddress(text)) {
    RETURN_IF_ERROR(SocketAddress::OfUnixPath(text.substr(strlen(kUnixScheme))).status());
    std::string uri;
    for (const char c : text) {
      const bool is_plain = absl::ascii_isalnum(c) || c == '/' || c == ':';
      uri += is_plain ? std::string(1, c) : "%" + absl::BytesToHexString({&c, 1});
    }
    return Destination{uri};
  }
  ASSIGN_OR_RETURN(const Address address, ParseAddress(text, kDefaultPort));
  const auto found = Resolve(address);
  if (!found.ok()) return absl::UnavailableError(found.status().message());
  Destination destination{.addresses = *found};
  std::vector<std::string> numbers;
  for (const SocketAddress& one : *found) {
    // One scheme has to serve both families; gRPC dials a mapped address as IPv4 if it must.
    Address number = one.Numeric();
    if (one.family() == AF_INET) number.host.insert(0, "::ffff:");
    numbers.push_back(absl::StrReplaceAll(number.ToString(), {{"%", "%25"}}));
    destination.is_local = destination.is_local && one.IsLoopback();
  }
  destination.uri = "ipv6:" + absl::StrJoin(numbers, ",");
  return destination;
}

absl::StatusOr<ClientCredentials> LoadCredentials(const DialOptions& options) {
  ClientCredentials credentials{.tls_name = options.tls_name};
  ASSIGN_OR_RETURN(credentials.token, LoadToken(options.token_file));
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError("--tls-cert and --tls-key go together");
  }
  if (options.tls || !(options.tls_ca + options.tls_cert + options.tls_name).empty()) {
    grpc::SslCredentialsOptions tls;
    ASSIGN_OR_RETURN(tls.pem_root_certs, LoadPem(options.tls_ca));
    ASSIGN_OR_RETURN(tls.pem_cert_chain, LoadPem(options.tls_cert));
    ASSIGN_OR_RETURN(tls.pem_private_key, LoadPem(options.tls_key));
    credentials.tls = grpc::SslCredentials(tls);
  }
  return credentials;
}

class GrpcDialer final : public Dialer {
 public:
  GrpcDialer(ClientCredentials credentials, std::shared_ptr<GrpcRoute> relay)
      : credentials_(std::move(credentials)), relay_(std::move(relay)) {}

  std::vector<LinkedHost> Dial(const std::vector<Target>& targets) override {
    const auto window_bytes =
        static_cast<int>(std::clamp(kWindowBudgetBytes / std::max<size_t>(targets.size(), 1),
                                    kMinWindowBytes, kMaxWindowBytes));
    std::vector<LinkedHost> hosts;
    for (Target target : targets) {
      if (absl::StartsWith(target.address, kXlaScheme)) {
        Target server{.address = target.address.substr(strlen(kXlaScheme))};
        if (relay_ != nullptr) server.tunnel = NewRelayTunnel(relay_, server.address);
        hosts.push_back({target, DialXlaServer(std::move(server))});
        continue;
      }
      if (relay_ != nullptr && target.tunnel == nullptr) {
        target.tunnel = NewRelayTunnel(relay_, target.address);
      }
      ClientCredentials credentials = credentials_;
      if (credentials.token.empty()) credentials.token = target.token;
      hosts.push_back(
          {target, NewGrpcLink(std::make_unique<GrpcRoute>(target, credentials, window_bytes))});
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
    grpc::ClientContext context;
    ASSIGN_OR_RETURN(const auto channel, relay_->Begin(context, kResolveTimeout));
    v1::ResolveRequest request;
    request.set_name(name);
    v1::ResolveResponse response;
    RETURN_IF_ERROR(relay_->End(v1::Profiler::Stub(channel).Resolve(&context, request, &response),
                                kResolveTimeout));
    return std::vector<std::string>(response.addresses().begin(), response.addresses().end());
  }

  const ClientCredentials credentials_;
  const std::shared_ptr<GrpcRoute> relay_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Dialer>> Dialer::Create(const DialOptions& options) {
  // Its lines would repeat, less clearly, what each host's reason says.
  if (Environment("GRPC_VERBOSITY").empty()) gpr_set_log_function([](gpr_log_func_args*) {});
  ASSIGN_OR_RETURN(ClientCredentials credentials, LoadCredentials(options));
  std::shared_ptr<GrpcRoute> relay;
  if (!options.via.empty()) {
    ASSIGN_OR_RETURN(const Address address, ParseAddress(options.via, kDefaultPort));
    ClientCredentials for_relay = credentials;
    if (options.via_no_tls) for_relay.tls = nullptr;
    relay = std::make_shared<GrpcRoute>(
        options.via == "local" ? LocalTarget() : Target{address.ToString()}, for_relay,
        kMaxWindowBytes);
  }
  return std::make_unique<GrpcDialer>(std::move(credentials), std::move(relay));
}

GrpcRoute::GrpcRoute(Target target, ClientCredentials credentials, int window_bytes,
                     int max_answer_bytes)
    : target_(std::move(target)),
      credentials_(std::move(credentials)),
      window_bytes_(window_bytes),
      max_answer_bytes_(max_answer_bytes) {}

absl::Status GrpcRoute::Connect() {
  if (channel_ != nullptr) return absl::OkStatus();
  std::string address = target_.address;
  if (target_.tunnel != nullptr) {
    ASSIGN_OR_RETURN(address, target_.tunnel->Open());
  }
  ASSIGN_OR_RETURN(const Destination destination, DestinationOf(address));
  if (target_.tunnel == nullptr) dialled_ = destination.addresses;
  const bool use_tls = credentials_.tls != nullptr && !IsUnixAddress(target_.address);
  is_private_ = use_tls || (target_.tunnel ? target_.tunnel->is_private() : destination.is_local);

  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Or a new channel reuses a dead link.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, window_bytes_);
  arguments.SetInt(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE);
  arguments.SetMaxReceiveMessageSize(max_answer_bytes_);
  if (use_tls) {
    ASSIGN_OR_RETURN(const Address named, ParseAddress(target_.address, kDefaultPort));
    const std::string& own_name = target_.tls_name.empty() ? named.host : target_.tls_name;
    arguments.SetSslTargetNameOverride(credentials_.tls_name.empty() ? own_name
                                                                     : credentials_.tls_name);
  } else {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "planetraced");
  }
  channel_ = grpc::CreateCustomChannel(
      destination.uri, use_tls ? credentials_.tls : grpc::InsecureChannelCredentials(), arguments);
  return absl::OkStatus();
}

void GrpcRoute::Redial() {
  const std::lock_guard lock(mutex_);
  channel_ = nullptr;
}

bool GrpcRoute::IsPrivate() {
  const std::lock_guard lock(mutex_);
  return Connect().ok() && is_private_;
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> GrpcRoute::Begin(grpc::ClientContext& context,
                                                                absl::Duration timeout) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(Connect());
  if (is_private_ && !credentials_.token.empty() && !IsUnixAddress(target_.address)) {
    context.AddMetadata(kTokenHeader, kTokenPrefix + credentials_.token);
  }
  if (timeout != absl::InfiniteDuration()) {
    context.set_deadline(gpr_time_from_millis(absl::ToInt64Milliseconds(timeout), GPR_TIMESPAN));
  }
  return channel_;
}

std::string GrpcRoute::ExplainSilence() const {
  const auto is_near = [](const SocketAddress& one) {
    return one.IsLoopback() || AcceptsConnections(one);
  };
  if (dialled_.empty() || std::any_of(dialled_.begin(), dialled_.end(), is_near)) {
    return absl::StrCat("the daemon is hung, stopped or out of file descriptors",
                        target_.tunnel == nullptr ? "" : ", or the tunnel to it has stalled",
                        "; see its log");
  }
  return "the host is down, hung or behind a firewall";
}

std::string GrpcRoute::ExplainUnavailable(const std::string& detail) const {
  const auto says = [&](absl::string_view text) { return absl::StrContains(detail, text); };
  const std::string& address = target_.address;
  if (!says("failed to connect")) return "the connection to " + address + " broke";
  if (says("timed out")) return "no answer from " + address + ": " + ExplainSilence();
  if (IsUnixAddress(address)) {
    const std::string path = address.substr(strlen(kUnixScheme));
    if (says("Permission denied")) return "this user may not open " + path;
    return absl::StrCat("cannot reach a daemon at ", path,
                        ": start planetraced, or set PLANETRACE_RUNTIME_DIR to its folder");
  }
  const std::string lead = "cannot reach " + address + ": ";
  if (says("Connection refused")) {
    return lead + "connection refused; is planetraced running there with --listen?";
  }
  if (says("is not in peer certificate")) {
    return lead + "its certificate is for another name; give that name with --tls-name";
  }
  if (says("Ssl handshake failed") || says("Handshake")) {
    return lead + "the TLS handshake failed; check --tls-ca, and that the daemon has --tls-cert";
  }
  if (says("Failed to connect to remote host") || says("unreachable")) {
    return lead + detail.substr(detail.rfind(": ") + 2);
  }
  if (credentials_.tls == nullptr) {
    return lead +
           "it closed the connection; give --tls-ca if the daemon serves TLS, or else "
           "check that this is planetraced's port";
  }
  return lead +
         "it closed the TLS connection; if the daemon has --tls-client-ca, give a "
         "--tls-cert and --tls-key signed by that CA";
}

absl::Status GrpcRoute::End(const grpc::Status& status, absl::Duration timeout) {
  const std::string detail = ValidUtf8(status.error_message().substr(0, 2000));
  const std::lock_guard lock(mutex_);
  if (status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::DEADLINE_EXCEEDED) {
    channel_ = nullptr;
    if (target_.tunnel != nullptr) RETURN_IF_ERROR(target_.tunnel->last_error());
  }
  switch (status.error_code()) {
    case grpc::UNAVAILABLE:
      // All that gRPC says when it cannot load the credentials.
      if (credentials_.tls != nullptr && absl::StrContains(detail, "mpty address list")) {
        return absl::InvalidArgumentError(
            "cannot set up TLS: check --tls-ca, and that --tls-key has no passphrase and belongs "
            "to --tls-cert");
      }
      return absl::UnavailableError(ExplainUnavailable(detail));
    case grpc::DEADLINE_EXCEEDED:
      return absl::UnavailableError(absl::StrCat(
          "no answer from ", target_.address, " within ",
          FormatNanoseconds(absl::ToDoubleNanoseconds(timeout)), ": ", ExplainSilence()));
    case grpc::CANCELLED:
      return absl::UnavailableError("the call to " + target_.address + " was cut off");
    case grpc::UNAUTHENTICATED:
      if (is_private_ || credentials_.token.empty()) break;
      return absl::UnauthenticatedError(
          "this daemon asks for a token, which is never sent in clear beyond loopback: use TLS");
    case grpc::UNIMPLEMENTED:
      return absl::UnimplementedError(target_.address +
                                      " is no planetraced, or speaks another protocol version");
    default:
      break;
  }
  return {static_cast<absl::StatusCode>(status.error_code()), detail};
}

}  // namespace planetrace
