#include "client/transport/grpc_route.h"

#include <grpcpp/create_channel.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/async/event_loop.h"
#include "client/async/worker_pool.h"
#include "client/transport/grpc_calls.h"
#include "proto/base/address.h"
#include "proto/base/pod.h"
#include "proto/base/pod_proof.h"
#include "proto/base/secrets.h"
#include "proto/base/text.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

// Finding out why a call could not connect may use what is left of its timeout, within these.
constexpr absl::Duration kMinProbeTime = absl::Seconds(1);
constexpr absl::Duration kMaxProbeTime = absl::Seconds(5);
constexpr absl::Duration kOpeningPoll = absl::Milliseconds(10);
constexpr size_t kMaxServerMessageBytes = 2000;

struct Destination {
  std::string uri;       // As gRPC takes it.
  bool is_local = true;  // A Unix socket, or loopback addresses alone.
  std::vector<SocketAddress> addresses;
};

// Names are resolved here and not by gRPC, so that the addresses that were judged to be loopback
// are the ones that are dialled.
absl::StatusOr<Destination> DestinationOf(const std::string& text) {
  if (IsUnixAddress(text)) {
    ASSIGN_OR_RETURN(const SocketAddress socket,
                     SocketAddress::OfUnixPath(text.substr(strlen(kUnixScheme))));
    std::string uri;
    for (const char c : text) {
      const bool is_plain = absl::ascii_isalnum(c) || c == '/' || c == ':';
      uri += is_plain ? std::string(1, c) : "%" + absl::BytesToHexString({&c, 1});
    }
    return Destination{.uri = uri, .addresses = {socket}};
  }
  ASSIGN_OR_RETURN(const Address address, ParseAddress(text, kDefaultPort));
  const auto found = Resolve(address);
  if (!found.ok()) return absl::UnavailableError(found.status().message());
  Destination destination{.addresses = *found};
  std::vector<std::string> numbers;
  for (const SocketAddress& one : *found) {
    // A URI has one scheme for all of its addresses, so IPv4 addresses are mapped into IPv6. gRPC
    // dials those as IPv4 on a machine without IPv6.
    Address number = one.Numeric();
    if (one.family() == AF_INET) number.host.insert(0, "::ffff:");
    numbers.push_back(absl::StrReplaceAll(number.ToString(), {{"%", "%25"}}));
    destination.is_local = destination.is_local && one.IsLoopback();
  }
  destination.uri = "ipv6:" + absl::StrJoin(numbers, ",");
  return destination;
}

bool NeedsNameServer(const std::string& text) {
  if (IsUnixAddress(text)) return false;
  const absl::StatusOr<Address> address = ParseAddress(text, kDefaultPort);
  return address.ok() && !Network::Parse(address->host).ok();
}

grpc::ChannelArguments ChannelArgumentsFor(const RouteOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // With the global pool, a new channel would reuse the dead connection of the one before.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A fixed flow-control window bounds the memory that many hosts take together.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, options.window_bytes);
  arguments.SetInt(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE);
  arguments.SetMaxReceiveMessageSize(options.max_response_bytes);
  return arguments;
}

// A channel whose connection broke goes back to IDLE. One that could not connect reports
// TRANSIENT_FAILURE, or CONNECTING once it has begun to try again.
bool FailedToConnect(grpc::Channel& channel) {
  const grpc_connectivity_state state = channel.GetState(/*try_to_connect=*/false);
  return state == GRPC_CHANNEL_TRANSIENT_FAILURE || state == GRPC_CHANNEL_CONNECTING;
}

}  // namespace

GrpcRoute::GrpcRoute(Target target, RouteOptions options)
    : target_(std::move(target)), options_(std::move(options)) {}

absl::StatusOr<GrpcRoute::Connection> GrpcRoute::NewConnection() const {
  const bool is_tunnelled = target_.tunnel != nullptr;
  std::string address = target_.address;
  if (is_tunnelled) {
    ASSIGN_OR_RETURN(address, target_.tunnel->Open());
  }
  ASSIGN_OR_RETURN(const Destination destination, DestinationOf(address));
  Connection connection{.endpoint = {.kind = options_.kind,
                                     .address = target_.address,
                                     .is_tunnelled = is_tunnelled,
                                     .dialled = {.addresses = destination.addresses}}};
  grpc::ChannelArguments arguments = ChannelArgumentsFor(options_);
  std::shared_ptr<grpc::ChannelCredentials> credentials;
  if (options_.tls != nullptr && !IsUnixAddress(target_.address)) {
    std::string own_name = target_.tls_name;
    if (own_name.empty()) {
      ASSIGN_OR_RETURN(const Address named, ParseAddress(target_.address, kDefaultPort));
      own_name = named.host;
    }
    ProbeRequest& dialled = connection.endpoint.dialled;
    dialled.tls = &options_.tls->files;
    dialled.tls_name = options_.tls->name.empty() ? own_name : options_.tls->name;
    arguments.SetSslTargetNameOverride(dialled.tls_name);
    credentials = options_.tls->credentials;
    connection.is_private = true;
  } else {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "planetraced");
    credentials = grpc::InsecureChannelCredentials();
    connection.is_private = is_tunnelled ? target_.tunnel->is_private() : destination.is_local;
  }
  connection.channel = grpc::CreateCustomChannel(destination.uri, credentials, arguments);
  return connection;
}

GrpcRoute::SharedConnection GrpcRoute::connection() {
  const absl::MutexLock lock(&connection_mutex_);
  return connection_;
}

absl::StatusOr<GrpcRoute::SharedConnection> GrpcRoute::Connect() {
  const absl::MutexLock opening(&opening_mutex_);
  if (SharedConnection standing = connection()) return standing;
  ASSIGN_OR_RETURN(Connection made, NewConnection());
  const absl::MutexLock lock(&connection_mutex_);
  return connection_ = std::make_shared<const Connection>(std::move(made));
}

Task<absl::StatusOr<GrpcRoute::SharedConnection>> GrpcRoute::ConnectWithoutBlocking() {
  const uint64_t cancellations = cancellations_;
  // One host that is slow to open must not take several of the pool's threads.
  while (is_task_opening_) co_await Sleep(kOpeningPoll);
  absl::StatusOr<SharedConnection> result = connection();
  const auto connect = [&] {
    if (cancellations_ == cancellations) result = Connect();
  };
  if (*result != nullptr) {
    // It stands already.
  } else if (target_.tunnel == nullptr && !NeedsNameServer(target_.address)) {
    connect();
  } else {
    is_task_opening_ = true;
    co_await WorkerPool::ForNetwork().Run(connect);
    is_task_opening_ = false;
  }
  if (cancellations_ != cancellations) co_return CutOffError();
  co_return result;
}

void GrpcRoute::Redial() { Drop(connection()); }

void GrpcRoute::Drop(const SharedConnection& connection) {
  const absl::MutexLock lock(&connection_mutex_);
  if (connection_ == connection) connection_ = nullptr;
}

// A tunnel may keep this waiting while it is being opened.
Task<absl::Status> GrpcRoute::TunnelError() {
  absl::Status error;
  const auto ask = [&] { error = target_.tunnel->last_error(); };
  if (target_.tunnel != nullptr) co_await WorkerPool::ForNetwork().Run(ask);
  co_return error;
}

absl::StatusOr<SharedChannel> GrpcRoute::ShareChannel() {
  ASSIGN_OR_RETURN(const auto standing, Connect());
  return SharedChannel{standing->channel, standing->is_private,
                       MayAuthorize(*standing) ? options_.token : ""};
}

void GrpcRoute::CancelCalls() {
  ++cancellations_;
  const absl::MutexLock lock(&calls_mutex_);
  for (grpc::ClientContext* context : running_calls_) context->TryCancel();
}

absl::Status GrpcRoute::Call(grpc::ClientContext& context, absl::Duration timeout, CallBody body) {
  ASSIGN_OR_RETURN(const SharedConnection connection, Connect());
  const Attempt attempt =
      BeginCall(connection, context, timeout, /*has_deadline=*/timeout != absl::InfiniteDuration());
  const grpc::Status status = body(connection->channel);
  EndCall(context);
  return EventLoop::Real().Run(Explain(attempt, status));
}

Task<absl::Status> GrpcRoute::Run(absl::Duration timeout, bool has_deadline, TaskBody body) {
  const absl::StatusOr<SharedConnection> connection = co_await ConnectWithoutBlocking();
  if (!connection.ok()) co_return connection.status();
  // A first call, or the first since the daemon restarted, only learns the challenge.
  for (bool may_repeat = target_.proof_port != 0 && MayAuthorize(**connection);;
       may_repeat = false) {
    grpc::ClientContext context;
    const Attempt attempt = BeginCall(*connection, context, timeout, has_deadline);
    const grpc::Status status = co_await body((*connection)->channel, context);
    EndCall(context);
    if (!may_repeat || status.error_code() != grpc::UNAUTHENTICATED) {
      co_return co_await Explain(attempt, status);
    }
    challenge_ = status.error_details();
    if (challenge_.empty()) {
      co_return absl::UnauthenticatedError(
          "it asks for the token itself, which is never sent to a pod with hostNetwork: give the "
          "sidecar this client's release");
    }
  }
}

Task<absl::Status> GrpcRoute::Ask(std::string method, const google::protobuf::MessageLite& request,
                                  google::protobuf::MessageLite& response, absl::Duration timeout,
                                  v1::ClockSample* trip) {
  const auto call = [&](const auto& channel, grpc::ClientContext& context) {
    return CallUnary(channel, context, method, request, response, trip);
  };
  co_return co_await Run(timeout, /*has_deadline=*/timeout != absl::InfiniteDuration(), call);
}

// Any answer will do, also that the server has no such method. The connection is kept in any case.
Task<absl::Status> GrpcRoute::Ping(absl::Duration timeout) {
  const SharedConnection standing = connection();
  if (standing == nullptr) co_return absl::OkStatus();  // The host has not been asked anything yet.
  const std::string method = "/grpc.health.v1.Health/Check";
  const v1::StopResponse empty;
  v1::StopResponse ignored;
  grpc::ClientContext context;
  BeginCall(standing, context, timeout, /*has_deadline=*/true);
  const grpc::Status status =
      co_await CallUnary(standing->channel, context, method, empty, ignored, nullptr);
  EndCall(context);
  if (status.error_code() != grpc::DEADLINE_EXCEEDED) co_return absl::OkStatus();
  CO_RETURN_IF_ERROR(co_await TunnelError());
  co_return co_await TimeoutError(standing->endpoint, timeout);
}

bool GrpcRoute::MayAuthorize(const Connection& connection) const {
  return connection.is_private && !options_.token.empty() && !IsUnixAddress(target_.address);
}

GrpcRoute::Attempt GrpcRoute::BeginCall(SharedConnection connection, grpc::ClientContext& context,
                                        absl::Duration timeout, bool has_deadline) {
  if (MayAuthorize(*connection) && target_.proof_port == 0) {
    context.AddMetadata(kTokenHeader, kTokenPrefix + options_.token);
  } else if (MayAuthorize(*connection) && !challenge_.empty()) {
    context.AddMetadata(kTokenHeader, kProofPrefix + PodProof(options_.token, target_.pod,
                                                              target_.proof_port, challenge_));
  }
  if (!target_.pod.empty()) context.AddMetadata(kPodHeader, target_.pod);
  if (has_deadline) {
    context.set_deadline(gpr_time_from_millis(absl::ToInt64Milliseconds(timeout), GPR_TIMESPAN));
  }
  const absl::MutexLock lock(&calls_mutex_);
  running_calls_.insert(&context);
  return {std::move(connection), timeout, ClientNowNs(), cancellations_};
}

void GrpcRoute::EndCall(grpc::ClientContext& context) {
  const absl::MutexLock lock(&calls_mutex_);
  running_calls_.erase(&context);
}

Task<absl::Status> GrpcRoute::Explain(const Attempt& attempt, const grpc::Status& status) {
  const Connection& connection = *attempt.connection;
  const bool has_timed_out = status.error_code() == grpc::DEADLINE_EXCEEDED;
  if (!has_timed_out && status.error_code() != grpc::UNAVAILABLE) {
    co_return ServerError(connection, status);
  }
  const bool failed_to_connect = FailedToConnect(*connection.channel);
  // The tunnel is asked first, before another call can reopen it.
  const absl::Status tunnel_error = co_await TunnelError();
  Drop(attempt.connection);
  CO_RETURN_IF_ERROR(tunnel_error);
  if (has_timed_out) co_return co_await TimeoutError(connection.endpoint, attempt.timeout);
  const absl::Duration left = attempt.timeout - absl::Nanoseconds(ClientNowNs() - attempt.began_ns);
  const int64_t deadline_ns =
      ClientNowNs() + absl::ToInt64Nanoseconds(std::clamp(left, kMinProbeTime, kMaxProbeTime));
  const auto keep_waiting = [&] {
    return ClientNowNs() < deadline_ns && cancellations_ == attempt.cancellations;
  };
  ProbeResult probe;
  if (failed_to_connect)
    probe = co_await ProbeConnection(connection.endpoint.dialled, keep_waiting);
  co_return ConnectionError(connection.endpoint, probe);
}

absl::Status GrpcRoute::CutOffError() const {
  return absl::UnavailableError("the call to " + target_.address + " was cut off");
}

// The outcome of a call that did not fail because of the network.
absl::Status GrpcRoute::ServerError(const Connection& connection,
                                    const grpc::Status& status) const {
  const grpc::StatusCode code = status.error_code();
  if (code == grpc::CANCELLED) return CutOffError();
  if (code == grpc::UNIMPLEMENTED) return WrongServerError(connection.endpoint);
  if (code == grpc::UNAUTHENTICATED && !connection.is_private && !options_.token.empty()) {
    return absl::UnauthenticatedError(
        "this daemon asks for a token, which is never sent in clear beyond loopback: use TLS");
  }
  // A daemon words its errors for the user. Another program's are marked as its own.
  return {static_cast<absl::StatusCode>(code),
          absl::StrCat(options_.kind == ServerKind::kDaemon ? "" : "its profiler server answered: ",
                       ValidUtf8(status.error_message().substr(0, kMaxServerMessageBytes)))};
}

}  // namespace planetrace
