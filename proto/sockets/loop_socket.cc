#include "proto/sockets/loop_socket.h"

#include <event2/util.h>

#include <cerrno>

namespace planetrace {
namespace {

constexpr size_t kMaxReadBytes = 64 << 10;
constexpr absl::Duration kFullBacklogPause = absl::Milliseconds(10);

bool MustWait(ssize_t result) { return result < 0 && (errno == EAGAIN || errno == EINTR); }

}  // namespace

LoopSocket::LoopSocket(SocketLoop& loop, UniqueFd fd)
    : fd_(std::move(fd)), readable_(loop), writable_(loop) {
  evutil_make_socket_nonblocking(fd_.get());
  evutil_make_socket_closeonexec(fd_.get());
}

void LoopSocket::Connect(const SocketAddress& address, absl::Duration timeout,
                         std::function<void(int error)> done) {
  const int error = connect(fd_.get(), address.get(), address.size) == 0 ? 0 : errno;
  // A Unix socket says this while too many connections wait to be accepted.
  if (error == EAGAIN && timeout > kFullBacklogPause) {
    return writable_.Start(-1, SocketWait::Until::kTimeout, kFullBacklogPause,
                           [this, address, timeout, done = std::move(done)](bool /*is_ready*/) {
                             Connect(address, timeout - kFullBacklogPause, done);
                           });
  }
  if (error != EINPROGRESS) return done(error);
  writable_.Start(fd_.get(), SocketWait::Until::kWritable, timeout,
                  [this, done = std::move(done)](bool is_ready) {
                    int outcome = ETIMEDOUT;
                    socklen_t size = sizeof outcome;
                    if (is_ready) getsockopt(fd_.get(), SOL_SOCKET, SO_ERROR, &outcome, &size);
                    done(outcome);
                  });
}

void LoopSocket::Read(std::function<void(absl::string_view data)> done) {
  readable_.Start(fd_.get(), SocketWait::Until::kReadable, absl::InfiniteDuration(),
                  [this, done = std::move(done)](bool /*is_ready*/) {
                    char block[kMaxReadBytes];
                    const ssize_t size = recv(fd_.get(), block, sizeof block, 0);
                    if (MustWait(size)) return Read(done);
                    done({block, size < 0 ? 0 : static_cast<size_t>(size)});
                  });
}

void LoopSocket::Write(absl::string_view data, std::function<void()> done) {
  unsent_.append(data.data(), data.size());
  if (done != nullptr) on_sent_ = std::move(done);
  Flush();
}

void LoopSocket::Flush() {
  while (!unsent_.empty()) {
    const ssize_t sent = send(fd_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
    if (MustWait(sent)) {
      return writable_.Start(fd_.get(), SocketWait::Until::kWritable, absl::InfiniteDuration(),
                             [this](bool /*is_ready*/) { Flush(); });
    }
    unsent_.erase(0, sent < 0 ? unsent_.size() : sent);
  }
  unsent_.shrink_to_fit();  // Or thousands of idle connections would each keep their largest piece.
  if (on_sent_ != nullptr) std::exchange(on_sent_, nullptr)();
}

}  // namespace planetrace
