#include "client/discovery/tunnel_hub.h"

#include <fcntl.h>

#include <atomic>
#include <vector>

#include "client/discovery/target.h"
#include "proto/base/address.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

// A listener that cannot accept stays readable, so it is left alone for this long.
constexpr absl::Duration kFailedAcceptPause = absl::Milliseconds(100);

}  // namespace

void TunnelError::Set(absl::Status error) {
  const absl::MutexLock lock(&mutex_);
  error_ = std::move(error);
}

absl::Status TunnelError::Get() const {
  const absl::MutexLock lock(&mutex_);
  return error_;
}

TunnelHub::~TunnelHub() {
  if (loop_ == nullptr) return;
  loop_->Post([this] {
    is_closing_ = true;
    if (connections_.empty()) return closed_.Notify();
    std::vector<Connection*> open;
    open.reserve(connections_.size());
    for (const auto& entry : connections_) open.push_back(entry.first);
    for (Connection* connection : open) connection->Close();
  });
  closed_.WaitForNotification();
}

absl::Status TunnelHub::Start() {
  const absl::MutexLock lock(&start_mutex_);
  if (loop_ != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(folder_, TemporaryFolder::Create("/tmp"));  // $TMPDIR may be too long.
  ASSIGN_OR_RETURN(loop_, SocketLoop::Start());
  return absl::OkStatus();
}

void TunnelHub::Add(std::unique_ptr<Connection> connection) {
  Connection* const added = connection.get();
  connections_.emplace(added, std::move(connection));
  added->Start();
}

void TunnelHub::Remove(Connection* connection) {
  connections_.erase(connection);
  if (is_closing_ && connections_.empty()) closed_.Notify();
}

TunnelEntrance::~TunnelEntrance() {
  if (!listener_.valid()) return;
  hub_.loop().RunAndWait([this] { wait_.reset(); });
  unlink(path_.c_str());
}

absl::StatusOr<std::string> TunnelEntrance::Open() {
  static std::atomic<uint64_t> count = 0;
  const absl::MutexLock lock(&mutex_);
  if (!listener_.valid()) {
    RETURN_IF_ERROR(hub_.Start());
    path_ = hub_.folder() / absl::StrCat(++count, ".sock");
    ASSIGN_OR_RETURN(listener_, ListenOnUnixSocket(path_, SOCK_STREAM));
    fcntl(listener_.get(), F_SETFL, O_NONBLOCK);
    hub_.loop().Post([this] {
      wait_.emplace(hub_.loop());
      AcceptNext();
    });
  }
  return kUnixScheme + path_;
}

void TunnelEntrance::AcceptNext() {
  const auto accept_one = [this](bool /*is_ready*/) {
    UniqueFd near(accept(listener_.get(), nullptr, nullptr));
    if (near.valid()) {
      hub_.Add(carry_(std::move(near)));
    } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
      error_->Set(ErrnoError("cannot open a tunnel"));
      return wait_->Start(-1, SocketWait::Until::kTimeout, kFailedAcceptPause,
                          [this](bool /*is_ready*/) { AcceptNext(); });
    }
    AcceptNext();
  };
  wait_->Start(listener_.get(), SocketWait::Until::kReadable, absl::InfiniteDuration(), accept_one);
}

}  // namespace planetrace
