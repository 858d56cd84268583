#include "client/discovery/kubectl_proxy.h"

#include <atomic>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/discovery/port_forward_protocol.h"
#include "client/discovery/subprocess.h"
#include "client/discovery/tunnel_hub.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/clock/client_clock.h"
#include "proto/sockets/loop_socket.h"

namespace planetrace {

class KubectlProxy {
 public:
  KubectlProxy(std::vector<std::string> kubectl, absl::Duration timeout)
      : kubectl_(std::move(kubectl)), timeout_(timeout) {}

  // Thread-safe. `may_hang` says that a connection through it has failed.
  absl::Status EnsureRunning(bool may_hang) {
    RETURN_IF_ERROR(hub_.Start());
    const absl::MutexLock lock(&mutex_);
    const bool is_running = state_.ok() && process_ != nullptr && process_->IsRunning();
    // Thousands of pods may fail at once, and they share one check and one restart.
    if ((is_running && !may_hang) || ClientNowNs() < next_check_ns_) return state_;
    if (!is_running || !Answers()) state_ = Restart();
    next_check_ns_ = ClientNowNs() + kCheckPauseNs;
    return state_;
  }

  TunnelHub& hub() { return hub_; }
  absl::StatusOr<SocketAddress> address() const { return SocketAddress::OfUnixPath(SocketPath()); }

 private:
  static constexpr int64_t kCheckPauseNs = 1'000'000'000;
  static constexpr absl::Duration kStartPoll = absl::Milliseconds(10);

  std::string SocketPath() const { return hub_.folder() / "kubectl.sock"; }

  // kubectl refuses this path by itself, so the answer does not depend on the cluster.
  bool Answers() const {
    const UniqueFd fd(socket(AF_UNIX, SOCK_STREAM, 0));
    const timeval patience = absl::ToTimeval(timeout_ / 2);
    for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
      setsockopt(fd.get(), SOL_SOCKET, option, &patience, sizeof patience);
    }
    const absl::StatusOr<SocketAddress> proxy = address();
    char first = 0;
    // Without a descriptor there is no telling, and a restart would cut every pod off.
    return !fd.valid() || (proxy.ok() && connect(fd.get(), proxy->get(), proxy->size) == 0 &&
                           SendAll(fd.get(), "GET / HTTP/1.0\r\nHost: localhost\r\n\r\n") &&
                           (recv(fd.get(), &first, 1, 0) == 1 || errno == EINTR));
  }

  absl::Status Restart() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    process_ = nullptr;
    unlink(SocketPath().c_str());
    std::vector<std::string> words = kubectl_;
    // A gateway such as Rancher has the cluster's name in the server's path.
    words.insert(words.end(), {"proxy", "--unix-socket=" + SocketPath(), "--append-server-path",
                               "--accept-paths=^/api/v1/namespaces/[^/]+/pods/[^/]+/portforward$",
                               "--reject-paths=^$"});
    ASSIGN_OR_RETURN(process_, BackgroundCommand::Start(words));
    const int64_t deadline_ns = ClientNowNs() + absl::ToInt64Nanoseconds(timeout_);
    for (; ClientNowNs() < deadline_ns; absl::SleepFor(kStartPoll)) {
      if (IsListening(SocketPath())) return absl::OkStatus();
      if (process_->IsRunning()) continue;
      return absl::UnavailableError("kubectl proxy ended: " +
                                    ValidUtf8(absl::StrJoin(process_->LastLines(), "; ")));
    }
    return absl::UnavailableError("kubectl proxy did not start within " +
                                  FormatNanoseconds(absl::ToDoubleNanoseconds(timeout_)));
  }

  const std::vector<std::string> kubectl_;
  const absl::Duration timeout_;
  TunnelHub hub_;
  absl::Mutex mutex_;
  std::unique_ptr<BackgroundCommand> process_ ABSL_GUARDED_BY(mutex_);
  absl::Status state_ ABSL_GUARDED_BY(mutex_);
  int64_t next_check_ns_ ABSL_GUARDED_BY(mutex_) = 0;
};

namespace {

// Copies between gRPC's connection, which is near, and a WebSocket to the pod.
class ForwardedConnection final : public TunnelHub::Connection {
 public:
  ForwardedConnection(KubectlProxy& proxy, PortForwardPlan plan, UniqueFd near,
                      std::shared_ptr<TunnelError> error)
      : proxy_(proxy),
        plan_(std::move(plan)),
        error_(std::move(error)),
        near_(proxy.hub().loop(), std::move(near)) {}

  void Start() override {
    const absl::StatusOr<SocketAddress> address = proxy_.address();
    if (!address.ok()) return Fail(address.status());
    UniqueFd fd(socket(AF_UNIX, SOCK_STREAM, 0));
    if (!fd.valid()) return Fail(ErrnoError("cannot open a tunnel"));
    // This is the reason if the pod's call times out first.
    error_->Set(absl::UnavailableError(
        "no answer to the port-forward: the pod's node is down, or the API server is slow"));
    far_.emplace(proxy_.hub().loop(), std::move(fd));
    ReadNear();
    far_->Connect(*address, plan_.timeout, [this](int error) {
      if (error != 0) return Fail(ErrnoError("cannot reach kubectl proxy", error));
      far_->Write(PortForwardRequest(plan_.kube_namespace, plan_.pod, plan_.port), nullptr);
      ReadFar();
    });
  }

  void Close() override { proxy_.hub().Remove(this); }

 private:
  // gRPC speaks first. Those few bytes are held, so that its hanging up is seen even while a dead
  // node keeps the forward from opening.
  void ReadNear() {
    near_.Read([this](absl::string_view data) {
      if (data.empty()) return Close();
      if (reader_.is_open()) return far_->Write(PortForwardFrame(data), [this] { ReadNear(); });
      absl::StrAppend(&early_data_, data);
      if (early_data_.size() < kMaxEarlyBytes) ReadNear();
    });
  }

  void ReadFar() {
    far_->Read([this](absl::string_view bytes) {
      const bool was_open = reader_.is_open();
      const PortForwardReader::Output output = reader_.Feed(bytes);
      if (bytes.empty()) reader_.Finish();
      if (reader_.is_open() && !was_open) {
        error_->Set(absl::OkStatus());
        far_->Write(PortForwardFrame(std::exchange(early_data_, "")), [this] { ReadNear(); });
      }
      if (!output.reply.empty()) far_->Write(output.reply, nullptr);
      near_.Write(output.data, [this] { reader_.has_ended() ? End() : ReadFar(); });
    });
  }

  void End() {
    const std::string& why = reader_.error();
    if (why.empty()) return Close();
    // An API server that cannot reach the node says "refused" too, but before the forward opens.
    const bool pod_refused = reader_.is_open() && absl::StrContains(why, "refused");
    Fail(pod_refused ? NoDaemonInPodError(plan_) : absl::UnavailableError("port-forward: " + why));
  }

  // The reason must be in place before the pod's call sees its connection close.
  void Fail(const absl::Status& why) {
    error_->Set(absl::UnavailableError(why.message()));
    Close();
  }

  static constexpr size_t kMaxEarlyBytes = 16 << 10;

  KubectlProxy& proxy_;
  const PortForwardPlan plan_;
  const std::shared_ptr<TunnelError> error_;
  LoopSocket near_;
  std::optional<LoopSocket> far_;
  PortForwardReader reader_;
  std::string early_data_;
};

class ProxiedForward final : public Tunnel {
 public:
  ProxiedForward(std::shared_ptr<KubectlProxy> proxy, PortForwardPlan plan)
      : proxy_(std::move(proxy)),
        plan_(std::move(plan)),
        entrance_(proxy_->hub(), [this](UniqueFd near) {
          return std::make_unique<ForwardedConnection>(*proxy_, plan_, std::move(near),
                                                       entrance_.error());
        }) {}

  absl::StatusOr<std::string> Open() override {
    RETURN_IF_ERROR(proxy_->EnsureRunning(/*may_hang=*/was_opened_.exchange(true)));
    return entrance_.Open();
  }

  absl::Status last_error() const override { return entrance_.error()->Get(); }

  // The way is private sockets up to kubectl, and the API server's TLS from there.
  bool is_private() const override { return true; }

 private:
  const std::shared_ptr<KubectlProxy> proxy_;
  const PortForwardPlan plan_;
  std::atomic<bool> was_opened_ = false;
  TunnelEntrance entrance_;
};

}  // namespace

std::shared_ptr<KubectlProxy> NewKubectlProxy(std::vector<std::string> kubectl,
                                              absl::Duration timeout) {
  return std::make_shared<KubectlProxy>(std::move(kubectl), timeout);
}

std::shared_ptr<Tunnel> NewProxiedForward(std::shared_ptr<KubectlProxy> proxy,
                                          PortForwardPlan plan) {
  return std::make_shared<ProxiedForward>(std::move(proxy), std::move(plan));
}

}  // namespace planetrace
