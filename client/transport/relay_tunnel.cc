// The host's own gRPC connection, TLS and all, goes into a private Unix socket here and travels on
// as the payload of a Relay call. So the relay needs no credentials and, under TLS, sees nothing.

#include <poll.h>

#include <atomic>
#include <list>
#include <optional>
#include <thread>

#include "absl/synchronization/mutex.h"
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
    // The tunnel is opened again after a failure. Unless the relay has just answered, it may be the
    // connection to the relay that has silently died.
    if (suspect_relay_.exchange(true)) relay_->Redial();
    const absl::MutexLock lock(&mutex_);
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
    const absl::MutexLock lock(&mutex_);
    return last_error_;
  }

  // Only a literal loopback address counts, since the relay could resolve a name to anything.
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
    // This is the reason if the host's call times out before the relay has answered.
    SetError(
        absl::UnavailableError(absl::StrCat("no answer from the relay ", relay_->target().address,
                                            ", or it gets none from ", address_)));
    const absl::Status status =
        relay_->Stream(connection.context, absl::InfiniteDuration(), [&](const auto& channel) {
          v1::Profiler::Stub stub(channel);
          const auto stream = stub.Relay(&connection.context);
          v1::RelayRequest request;
          request.set_address(address_);
          v1::RelayResponse response;
          if (!stream->Write(request) || !stream->Read(&response)) return stream->Finish();
          SetError(absl::OkStatus());
          CopyBothWays(connection, *stream);
          stream->Finish();  // The host's own call sees the socket close, and reports that.
          return grpc::Status();
        });
    // ABORTED is how a relay that works says that it could not connect to the host.
    if (absl::IsAborted(status)) suspect_relay_ = false;
    // The reason must be in place before the host's call sees its connection close.
    if (!status.ok()) {
      SetError({absl::IsAborted(status) ? absl::StatusCode::kUnavailable : status.code(),
                absl::StrCat("relay ", relay_->target().address, ": ", status.message())});
    }
    shutdown(socket, SHUT_RDWR);
  }

  static void CopyBothWays(Connection& connection,
                           grpc::ClientReaderWriter<v1::RelayRequest, v1::RelayResponse>& stream) {
    const int socket = connection.socket.get();
    std::thread outward([&] {
      v1::RelayRequest request;
      std::string block(16 << 10, '\0');
      for (ssize_t size = 0; (size = recv(socket, block.data(), block.size(), 0)) != 0;) {
        if (size < 0 && errno == EINTR) continue;
        if (size < 0) break;
        request.set_data(block.data(), size);
        if (!stream.Write(request)) break;
      }
      connection.context.TryCancel();
    });
    v1::RelayResponse response;
    while (stream.Read(&response) && !response.data().empty() && SendAll(socket, response.data())) {
    }
    connection.context.TryCancel();
    shutdown(socket, SHUT_RDWR);
    outward.join();
  }

  void SetError(absl::Status error) {
    const absl::MutexLock lock(&mutex_);
    last_error_ = std::move(error);
  }

  const std::shared_ptr<GrpcRoute> relay_;
  const std::string address_;
  std::atomic<bool> suspect_relay_ = false;
  mutable absl::Mutex mutex_;
  absl::Status last_error_ ABSL_GUARDED_BY(mutex_);
  // The first Open sets these, and they do not change while `acceptor_` runs.
  std::optional<TemporaryFolder> folder_;
  UniqueFd listener_;
  UniqueFd stop_reader_;  // A socket pair, by which the destructor wakes `acceptor_`.
  UniqueFd stop_writer_;
  std::thread acceptor_;
};

}  // namespace

std::shared_ptr<Tunnel> NewRelayTunnel(std::shared_ptr<GrpcRoute> relay, std::string address) {
  return std::make_shared<RelayTunnel>(std::move(relay), std::move(address));
}

}  // namespace planetrace
