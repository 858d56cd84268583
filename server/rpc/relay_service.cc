#include "server/rpc/relay_service.h"

#include <atomic>
#include <optional>

#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/sockets/loop_socket.h"
#include "server/agents/descriptors.h"
#include "server/log.h"
#include "server/rpc/profiler_service.h"
#include "server/rpc/relay_workers.h"

namespace planetrace {
namespace {

using RelayReactor = grpc::ServerBidiReactor<v1::RelayRequest, v1::RelayResponse>;

constexpr absl::Duration kRelayConnectTimeout = absl::Seconds(5);
constexpr int kMaxRelayedConnections = 32768;  // In the whole daemon.

class RefusedRelayCall final : public RelayReactor {
 public:
  explicit RefusedRelayCall(grpc::Status why) { Finish(std::move(why)); }
  void OnDone() override { delete this; }
};

// gRPC's threads only hand each event to the loop, whose thread owns all of the state.
class RelayCall final : public RelayReactor {
 public:
  struct Setting {
    const RelayRules& rules;
    RelayWorkers& workers;
    SocketLoop& loop;
    std::string caller;
    bool is_for_owner = false;
  };

  static absl::StatusOr<RelayReactor*> Start(Setting setting) {
    if (count_ >= kMaxRelayedConnections) {
      return absl::ResourceExhaustedError(
          "it carries 32,768 connections, which is its limit: spread the hosts over more relays");
    }
    const auto call = std::make_shared<RelayCall>(std::move(setting));
    call->self_ = call;
    call->StartRead(&call->request_);
    return call.get();
  }

  explicit RelayCall(Setting setting) : setting_(std::move(setting)) { ++count_; }
  ~RelayCall() override { --count_; }

  void OnReadDone(bool ok) override {
    setting_.loop.Post([this, ok] {
      if (!ok || is_over_) return End(absl::OkStatus());
      target_ ? SendRequestOn() : FindTarget();
    });
  }

  void OnWriteDone(bool ok) override {
    setting_.loop.Post([this, ok] {
      is_writing_ = false;
      if (!ok || is_over_) return End(absl::OkStatus());
      // After the target's end the call stays open until the caller, having read all, hangs up.
      if (has_target_ended_) return;
      target_->Read([this](absl::string_view data) {
        has_target_ended_ = data.empty();
        Respond(data);
      });
    });
  }

  void OnCancel() override {
    setting_.loop.Post([this] { End(absl::OkStatus()); });
  }

  void OnDone() override {
    setting_.loop.Post([this] { const auto last_reference = std::move(self_); });
  }

 private:
  void FindTarget() {
    const absl::StatusOr<Address> address = ParseAddress(request_.address(), kDefaultPort);
    if (!address.ok()) return End(address.status());
    // A number needs no name server, so it does not queue behind names that do.
    if (Network::Parse(address->host).ok()) return TryTargets(setting_.rules.TargetsOf(*address));
    // The call may end first, so this holds nothing of it.
    setting_.workers.LookUp([weak = std::weak_ptr(self_), rules = &setting_.rules,
                             loop = &setting_.loop, name = *address] {
      if (weak.expired()) return;
      loop->Post([weak, found = rules->TargetsOf(name)] {
        if (const auto call = weak.lock(); call != nullptr && !call->is_over_) {
          call->TryTargets(found);
        }
      });
    });
  }

  void TryTargets(const absl::StatusOr<std::vector<SocketAddress>>& found) {
    if (!found.ok()) return End(found.status());
    candidates_ = *found;
    TryTarget(0, absl::OkStatus());
  }

  // `failure` is why the candidates before `index` did not work.
  void TryTarget(size_t index, const absl::Status& failure) {
    if (index == candidates_.size()) return End(failure);
    absl::StatusOr<UniqueFd> fd = RelaySocketFor(candidates_[index], setting_.is_for_owner);
    if (!fd.ok()) return TryTarget(index + 1, failure.ok() ? fd.status() : failure);
    target_.emplace(setting_.loop, *std::move(fd));
    target_->Connect(candidates_[index], kRelayConnectTimeout, [this, index](int error) {
      if (error != 0) {
        const absl::Status why = ErrnoError("cannot connect to " + request_.address(), error);
        return TryTarget(index + 1, absl::AbortedError(why.message()));
      }
      Log(Severity::kInfo, "relaying", {{"caller", setting_.caller}, {"to", request_.address()}});
      Respond("");
      SendRequestOn();
    });
  }

  void SendRequestOn() {
    target_->Write(request_.data(), [this] { StartRead(&request_); });
  }

  void Respond(absl::string_view data) {
    response_.set_data(std::string(data));
    is_writing_ = true;
    StartWrite(&response_);
  }

  // Safe to repeat. With a write under way, its end finishes the call.
  void End(const absl::Status& status) {
    is_over_ = true;
    target_.reset();
    if (is_writing_ || std::exchange(is_finished_, true)) return;
    Finish({static_cast<grpc::StatusCode>(status.code()), MessageOf(status)});
  }

  static inline std::atomic<int> count_ = 0;

  const Setting setting_;
  std::shared_ptr<RelayCall> self_;  // Until gRPC is done with the call.
  v1::RelayRequest request_;
  v1::RelayResponse response_;
  std::vector<SocketAddress> candidates_;
  std::optional<LoopSocket> target_;
  bool is_writing_ = false;
  bool has_target_ended_ = false;
  bool is_over_ = false;
  bool is_finished_ = false;
};

}  // namespace

RelayService::RelayService(RelayRules rules, AccessPolicy policy)
    : rules_(std::move(rules)),
      policy_(std::move(policy)),
      workers_(std::make_unique<RelayWorkers>()) {
  // One callback method moves all of a server's polling to gRPC's callback threads, which answer
  // later. So this does, for relays alone, what the generated WithCallbackMethod_Relay always does.
  if (rules_.networks.empty()) return;
  const auto start_call = [this](grpc::CallbackServerContext* context) -> RelayReactor* {
    RelayReactor* call = nullptr;
    const grpc::Status status = AdmitUnder(policy_, *context, [&](const Caller& caller) {
      RETURN_IF_ERROR(CheckDescriptors());
      ASSIGN_OR_RETURN(SocketLoop* const loop, workers_->Loop());
      ASSIGN_OR_RETURN(
          call, RelayCall::Start({rules_, *workers_, *loop, caller.description, policy_.is_owner}));
      return absl::OkStatus();
    });
    return status.ok() ? call : new RefusedRelayCall(status);
  };
  const google::protobuf::FileDescriptor& file = *v1::RelayRequest::descriptor()->file();
  MarkMethodCallback(
      file.FindServiceByName("Profiler")->FindMethodByName("Relay")->index(),
      new grpc::internal::CallbackBidiHandler<v1::RelayRequest, v1::RelayResponse>(start_call));
}

RelayService::~RelayService() = default;

grpc::Status RelayService::Relay(
    grpc::ServerContext* context,
    grpc::ServerReaderWriter<v1::RelayResponse, v1::RelayRequest>* /*stream*/) {
  return AdmitUnder(policy_, *context, [](const Caller& /*caller*/) { return NotARelayError(); });
}

}  // namespace planetrace
