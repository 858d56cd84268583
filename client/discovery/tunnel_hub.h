// What the tunnels to many hosts share: one thread, and one private folder of sockets.
//
//   gRPC's connection to a host --> that host's socket in the folder --> a Connection --> far away
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "proto/base/file.h"
#include "proto/sockets/socket_loop.h"

namespace planetrace {

// Why a tunnel's last connection failed. Connections may outlive their tunnel. Thread-safe.
class TunnelError {
 public:
  void Set(absl::Status error);
  absl::Status Get() const;

 private:
  mutable absl::Mutex mutex_;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

class TunnelHub {
 public:
  // It belongs to the loop's thread.
  class Connection {
   public:
    virtual ~Connection() = default;
    virtual void Start() = 0;
    // Safe to repeat. It leads to Remove, at once or later.
    virtual void Close() = 0;
  };

  TunnelHub() = default;
  // Closes every connection and waits for them. No entrance may be left.
  ~TunnelHub();

  // Starts the thread and makes the folder, unless that is done. Thread-safe.
  absl::Status Start();
  // These two need Start.
  SocketLoop& loop() { return *loop_; }
  const std::filesystem::path& folder() const { return folder_->path(); }

  // For the loop's thread. Remove destroys the connection.
  void Add(std::unique_ptr<Connection> connection);
  void Remove(Connection* connection);

 private:
  absl::Mutex start_mutex_;
  std::optional<TemporaryFolder> folder_;
  absl::flat_hash_map<Connection*, std::unique_ptr<Connection>> connections_;
  bool is_closing_ = false;
  absl::Notification closed_;
  std::unique_ptr<SocketLoop> loop_;  // Last, so that its thread ends first.
};

// One host's socket. It is for any thread but the loop's.
class TunnelEntrance {
 public:
  // Runs on the loop's thread, for each connection that comes in.
  using Carry = std::function<std::unique_ptr<TunnelHub::Connection>(UniqueFd near)>;

  TunnelEntrance(TunnelHub& hub, Carry carry) : hub_(hub), carry_(std::move(carry)) {}
  ~TunnelEntrance();

  // Returns "unix:PATH". The first call makes the socket.
  absl::StatusOr<std::string> Open();
  const std::shared_ptr<TunnelError>& error() const { return error_; }

 private:
  void AcceptNext();

  TunnelHub& hub_;
  const Carry carry_;
  const std::shared_ptr<TunnelError> error_ = std::make_shared<TunnelError>();
  absl::Mutex mutex_;
  std::string path_;  // This and `listener_` are set once, under `mutex_`.
  UniqueFd listener_;
  std::optional<SocketWait> wait_;  // The loop's.
};

}  // namespace planetrace
