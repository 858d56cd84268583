// The host's own gRPC connection, TLS and all, goes into a private Unix socket here and travels on
// as the payload of a Relay call. So the relay needs no credentials and, under TLS, sees nothing.

#include <poll.h>

#include <atomic>
#include <list>
#include <optional>
#include <thread>

#include "client/transport/grpc_route.h"
#include "proto/base/address.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/profiler.grpc.pb.h"

namespace planetrace {
namespace {

class RelayTunnel final : public Tunnel {
 public:
  RelayTunnel(std::shared_ptr<GrpcRoute> relay, std::string address)
      : relay_(std::move(relay)), address_(std::move(address)) {}

  ~RelayTunnel() override {
    if (!acceptor_.joinable()) return;
    shutdown(stop_writer_.get(), SHUT_RDWR);
    acceptor_.join();
  }

  absl::StatusOr<std::string> Open() override {
    // A second try: it may be the connection to the relay that has silently died.
    if (suspect_relay_.exchange(true)) relay_->Redial();
    const std::lock_guard lock(mutex_);
    if (!acceptor_.joinable()) {
      ASSIGN_OR_RETURN(folder_, TemporaryFolder::Create("/tmp"));  // $TMPDIR may be too long.
      ASSIGN_OR_RETURN(listener_, ListenOnUnixSocket(SocketPath(), SOCK_STREAM));
      int ends[2];
      if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
        return ErrnoError("cannot open a tunnel to " + address_);
      stop_reader_ = UniqueFd(ends[0]);
      stop_writer_ = UniqueFd(ends[1]);
      acceptor_ = std::thread([this] { AcceptConnections(); });
    }
    return kUnixScheme + SocketPath();
  }

  absl::Status last_error() const override {
    const std::lock_guard lock(mutex_);
    return last_error_;
  }

  // A name could mean anything to the relay.
  bool is_private() const override {
    const absl::StatusOr<Address> address = ParseAddress(address_, kDefaultPort);
    return address.ok() && (address->host == "localhost" || Network::Parse(address->host).ok()) &&
           IsLoopback(*address) && relay_->IsPrivate();
  }

 private:
  struct Connection {
    UniqueFd socket;
    grpc::ClientContext context;
    std::atomic<bool> is_over = false;
    std::thread thread;

    ~Connection() {
      context.TryCancel();
      if (thread.joinable()) thread.join();
    }
  };

  std::string SocketPath() const { return folder_->path() / "relay.sock"; }

  void AcceptConnections() {
    std::list<Connection> connections;
    pollfd waits[] = {{.fd = listener_.get(), .events = POLLIN},
                      {.fd = stop_reader_.get(), .events = POLLIN}};
    while (true) {
      if (poll(waits, std::size(waits), -1) <= 0) continue;
      if (waits[1].revents != 0) return;
      connections.remove_if([](const Connection& one) { return one.is_over.load(); });
      Connection& connection = connections.emplace_back();
      connection.socket = UniqueFd(accept(listener_.get(), nullptr, nullptr));
      connection.thread = std::thread([this, &connection] {
        if (connection.socket.valid()) Carry(connection);
        connection.is_over = true;
      });
    }
  }

  void Carry(Connection& connection) {
    const int socket = connection.socket.get();
    SetError(
        absl::UnavailableError(absl::StrCat("no answer from the relay ", relay_->target().address,
                                            ", or it gets none from ", address_)));
    const auto channel = relay_->Begin(connection.context, absl::InfiniteDuration());
    if (!channel.ok()) return HangUp(socket, channel.status());
    const auto stream = v1::Profiler::Stub(*channel).Relay(&connection.context);
    v1::RelayRequest request;
    request.set_address(address_);
    v1::RelayResponse response;
    if (!stream->Write(request) || !stream->Read(&response)) {
      const grpc::Status status = stream->Finish();
      // Not UNAVAILABLE, which is left to mean the way to the relay itself.
      const bool is_far_end = status.error_code() == grpc::ABORTED;
      if (is_far_end) suspect_relay_ = false;
      return HangUp(socket, is_far_end ? absl::UnavailableError(status.error_message())
                                       : relay_->End(status, absl::ZeroDuration()));
    }
    SetError(absl::OkStatus());
    std::thread outward([&] {
      request.clear_address();
      std::string block(16 << 10, '\0');
      for (ssize_t size = 0; (size = recv(socket, block.data(), block.size(), 0)) != 0;) {
        if (size < 0 && errno == EINTR) continue;
        if (size < 0) break;
        request.set_data(block.data(), size);
        if (!stream->Write(request)) break;
      }
      connection.context.TryCancel();
    });
    while (stream->Read(&response) && !response.data().empty() &&
           SendAll(socket, response.data())) {
    }
    connection.context.TryCancel();
    shutdown(socket, SHUT_RDWR);
    outward.join();
    stream->Finish();
  }

  // The reason is in place before the caller sees its connection close.
  void HangUp(int socket, const absl::Status& why) {
    SetError({why.code(), absl::StrCat("relay ", relay_->target().address, ": ", why.message())});
    shutdown(socket, SHUT_RDWR);
  }

  void SetError(absl::Status error) {
    const std::lock_guard lock(mutex_);
    last_error_ = std::move(error);
  }

  const std::shared_ptr<GrpcRoute> relay_;
  const std::string address_;
  std::atomic<bool> suspect_relay_ = false;
  mutable std::mutex mutex_;
  absl::Status last_error_;
  std::optional<TemporaryFolder> folder_;
  UniqueFd listener_;
  UniqueFd stop_reader_;
  UniqueFd stop_writer_;
  std::thread acceptor_;
};

}  // namespace

std::shared_ptr<Tunnel> NewRelayTunnel(std::shared_ptr<GrpcRoute> relay, std::string address) {
  return std::make_shared<RelayTunnel>(std::move(relay), std::move(address));
}

}  // namespace planetrace
