#include "client/transport/relay_tunnel.h"

#include <grpcpp/support/client_callback.h>

#include <atomic>

#include "absl/synchronization/mutex.h"
#include "client/discovery/tunnel_hub.h"
#include "proto/base/address.h"
#include "proto/base/contract.h"
#include "proto/base/secrets.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/clock/client_clock.h"
#include "proto/profiler.grpc.pb.h"
#include "proto/sockets/loop_socket.h"

namespace planetrace {

// Thread-safe.
class RelayHub {
 public:
  explicit RelayHub(std::shared_ptr<GrpcRoute> relay) : relay_(std::move(relay)) {}

  // Makes a new connection if the present one is `suspect`, unless that is new or has just carried
  // something. So when thousands of hosts fail on one connection, they share the next one too.
  absl::StatusOr<SharedChannel> Connect(const grpc::Channel* suspect) {
    const absl::MutexLock lock(&connect_mutex_);
    if (ClientNowNs() < failure_stands_until_ns_) return failure_;
    absl::StatusOr<SharedChannel> shared = relay_->ShareChannel();
    if (shared.ok() && shared->channel.get() == suspect && ClientNowNs() >= trusted_until_ns_) {
      relay_->Redial();
      shared = relay_->ShareChannel();
    }
    if (shared.ok()) {
      if (present_.exchange(shared->channel.get()) != shared->channel.get()) NoteAlive(present_);
      return shared;
    }
    failure_stands_until_ns_ = ClientNowNs() + kAnswerLifetimeNs;  // It may have been slow to find.
    return failure_ = shared.status();
  }

  void NoteAlive(const grpc::Channel* channel) {
    if (channel == present_) trusted_until_ns_ = ClientNowNs() + kAnswerLifetimeNs;
  }

  // Why the relay takes no calls, in the words that any other host would get.
  absl::Status Diagnose() {
    const absl::MutexLock lock(&diagnosis_mutex_);
    if (ClientNowNs() < diagnosis_stands_until_ns_) return diagnosis_;
    const auto answer = relay_->Unary(&v1::Profiler::Stub::ListProcesses,
                                      v1::ListProcessesRequest(), kDiagnosisTimeout);
    diagnosis_stands_until_ns_ = ClientNowNs() + kAnswerLifetimeNs;
    diagnosis_ =
        answer.ok() ? absl::UnavailableError("the connection to it broke") : answer.status();
    return diagnosis_;
  }

  GrpcRoute& relay() { return *relay_; }
  TunnelHub& tunnels() { return tunnels_; }

 private:
  static constexpr int64_t kAnswerLifetimeNs = 1'000'000'000;
  static constexpr absl::Duration kDiagnosisTimeout = absl::Seconds(2);

  const std::shared_ptr<GrpcRoute> relay_;
  std::atomic<const grpc::Channel*> present_ = nullptr;
  std::atomic<int64_t> trusted_until_ns_ = 0;
  absl::Mutex connect_mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(connect_mutex_);
  int64_t failure_stands_until_ns_ ABSL_GUARDED_BY(connect_mutex_) = 0;
  absl::Mutex diagnosis_mutex_;
  absl::Status diagnosis_ ABSL_GUARDED_BY(diagnosis_mutex_);
  int64_t diagnosis_stands_until_ns_ ABSL_GUARDED_BY(diagnosis_mutex_) = 0;
  TunnelHub tunnels_;
};

namespace {

// One Relay call. gRPC's threads only hand each event to the loop, whose thread owns the state.
// Its error is the call's own status, or DEADLINE_EXCEEDED while the relay has not answered.
class RelayedConnection final
    : public TunnelHub::Connection,
      private grpc::ClientBidiReactor<v1::RelayRequest, v1::RelayResponse> {
 public:
  RelayedConnection(RelayHub& hub, SharedChannel relay, const std::string& address, UniqueFd near,
                    std::shared_ptr<TunnelError> error)
      : hub_(hub),
        relay_(std::move(relay)),
        stub_(relay_.channel),
        error_(std::move(error)),
        near_(hub.tunnels().loop(), std::move(near)) {
    request_.set_address(address);
  }

  void Start() override {
    error_->Set(absl::DeadlineExceededError(""));
    if (!relay_.token.empty()) context_.AddMetadata(kTokenHeader, kTokenPrefix + relay_.token);
    stub_.async()->Relay(&context_, this);
    AddHold();  // Reads and writes start on the loop's thread, so the call must not end by itself.
    StartWrite(&request_);
    StartRead(&response_);
    StartCall();
  }

  void Close() override {
    if (is_over_) return;
    is_cancelled_ = true;
    context_.TryCancel();
    End();
  }

 private:
  void OnWriteDone(bool ok) override {
    if (!ok) return;  // The read fails too.
    Post([this] {
      near_.Read([this](absl::string_view data) {
        if (is_over_ || data.empty()) return Close();
        request_.clear_address();
        request_.set_data(std::string(data));
        StartWrite(&request_);
      });
    });
  }

  void OnReadDone(bool ok) override {
    Post([this, ok] {
      if (!ok) return End();
      hub_.NoteAlive(relay_.channel.get());
      if (is_over_ || (is_connected_ && response_.data().empty())) return Close();
      if (!std::exchange(is_connected_, true)) error_->Set(absl::OkStatus());
      near_.Write(std::exchange(*response_.mutable_data(), ""), [this] {
        if (!is_over_) StartRead(&response_);
      });
    });
  }

  void OnDone(const grpc::Status& status) override {
    Post([this, status] {
      // The reason must be in place before the host's call sees its connection close. A connection
      // that had stood needs none: that call reports that it broke.
      if (!is_connected_ && !is_cancelled_) {
        error_->Set({static_cast<absl::StatusCode>(status.error_code()),
                     ValidUtf8(status.error_message().substr(0, kMaxRelayMessageBytes))});
      }
      hub_.tunnels().Remove(this);
    });
  }

  void Post(std::function<void()> task) { hub_.tunnels().loop().Post(std::move(task)); }

  void End() {
    if (!std::exchange(is_over_, true)) RemoveHold();
  }

  static constexpr size_t kMaxRelayMessageBytes = 2000;

  RelayHub& hub_;
  const SharedChannel relay_;
  v1::Profiler::Stub stub_;
  const std::shared_ptr<TunnelError> error_;
  LoopSocket near_;
  grpc::ClientContext context_;
  v1::RelayRequest request_;
  v1::RelayResponse response_;
  bool is_connected_ = false;
  bool is_cancelled_ = false;
  bool is_over_ = false;
};

class RelayTunnel final : public Tunnel {
 public:
  RelayTunnel(std::shared_ptr<RelayHub> hub, std::string address)
      : hub_(std::move(hub)),
        address_(std::move(address)),
        entrance_(hub_->tunnels(), [this](UniqueFd near) {
          return std::make_unique<RelayedConnection>(*hub_, relay(), address_, std::move(near),
                                                     entrance_.error());
        }) {}

  absl::StatusOr<std::string> Open() override {
    // The tunnel is opened again after a failure. Unless the relay has just answered, it may be the
    // connection to the relay that has silently died.
    const bool has_answered = absl::IsAborted(entrance_.error()->Get());
    absl::StatusOr<SharedChannel> shared =
        hub_->Connect(has_answered ? nullptr : relay().channel.get());
    if (!shared.ok()) return FromRelay(shared.status());
    {
      const absl::MutexLock lock(&mutex_);
      relay_ = *std::move(shared);
    }
    return entrance_.Open();
  }

  absl::Status last_error() const override {
    absl::Status error = entrance_.error()->Get();
    switch (error.code()) {
      case absl::StatusCode::kOk:
        return error;
      case absl::StatusCode::kDeadlineExceeded:
        return absl::UnavailableError(absl::StrCat("no answer from the relay ", relay_address(),
                                                   ", or it gets none from ", address_));
      case absl::StatusCode::kAborted:  // The relay works, and could not connect to the host.
        return FromRelay(absl::UnavailableError(error.message()));
      case absl::StatusCode::kUnavailable:
      case absl::StatusCode::kCancelled:
      case absl::StatusCode::kUnauthenticated:
      case absl::StatusCode::kUnimplemented:
        return FromRelay(hub_->Diagnose());
      default:
        return FromRelay(error);
    }
  }

  // Only a literal loopback address counts, since the relay could resolve a name to anything.
  bool is_private() const override {
    const absl::StatusOr<Address> address = ParseAddress(address_, kDefaultPort);
    return address.ok() && (address->host == "localhost" || Network::Parse(address->host).ok()) &&
           IsLoopback(*address) && relay().is_private;
  }

 private:
  SharedChannel relay() const {
    const absl::MutexLock lock(&mutex_);
    return relay_;
  }
  const std::string& relay_address() const { return hub_->relay().target().address; }
  absl::Status FromRelay(const absl::Status& error) const {
    return {error.code(), absl::StrCat("relay ", relay_address(), ": ", error.message())};
  }

  const std::shared_ptr<RelayHub> hub_;
  const std::string address_;
  mutable absl::Mutex mutex_;
  SharedChannel relay_ ABSL_GUARDED_BY(mutex_);  // As of the last Open.
  TunnelEntrance entrance_;
};

}  // namespace

std::shared_ptr<RelayHub> NewRelayHub(std::shared_ptr<GrpcRoute> relay) {
  return std::make_shared<RelayHub>(std::move(relay));
}

std::shared_ptr<Tunnel> NewRelayTunnel(std::shared_ptr<RelayHub> hub, std::string address) {
  return std::make_shared<RelayTunnel>(std::move(hub), std::move(address));
}

}  // namespace planetrace
