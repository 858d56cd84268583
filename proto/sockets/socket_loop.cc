#include "proto/sockets/socket_loop.h"

#include <event2/event.h>
#include <sys/socket.h>

#include "absl/synchronization/notification.h"
#include "proto/base/status.h"

namespace planetrace {

SocketWait::SocketWait(SocketLoop& loop) : event_(event_new(loop.base_, -1, 0, nullptr, nullptr)) {}

SocketWait::~SocketWait() { event_free(event_); }

void SocketWait::Start(int fd, Until until, absl::Duration timeout, Callback callback) {
  callback_ = std::move(callback);
  const auto call_back = [](int /*fd*/, short what, void* self) {
    // Taken out first, since it may destroy this object or start the next wait.
    std::exchange(static_cast<SocketWait*>(self)->callback_, nullptr)(what != EV_TIMEOUT);
  };
  short what = 0;
  if (until == Until::kReadable) what = EV_READ;
  if (until == Until::kWritable) what = EV_WRITE;
  event_del(event_);
  event_assign(event_, event_get_base(event_), fd, what, call_back, this);
  const timeval limit = absl::ToTimeval(timeout);
  event_add(event_, timeout == absl::InfiniteDuration() ? nullptr : &limit);
}

absl::StatusOr<std::unique_ptr<SocketLoop>> SocketLoop::Start() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) return ErrnoError("cannot open a socket");
  UniqueFd reader(ends[0]);
  UniqueFd writer(ends[1]);
  for (const int end : ends) evutil_make_socket_closeonexec(end);
  event_base* base = event_base_new();
  if (base == nullptr) return ErrnoError("cannot wait for sockets");
  return std::unique_ptr<SocketLoop>(new SocketLoop(base, std::move(reader), std::move(writer)));
}

SocketLoop::SocketLoop(event_base* base, UniqueFd wake_reader, UniqueFd wake_writer)
    : base_(base), wake_reader_(std::move(wake_reader)), wake_writer_(std::move(wake_writer)) {
  thread_ = std::thread([this] {
    SocketWait wake(*this);
    AwaitTasks(wake);
    event_base_dispatch(base_);
  });
}

SocketLoop::~SocketLoop() {
  Post([this] { event_base_loopexit(base_, nullptr); });
  thread_.join();
  event_base_free(base_);
}

void SocketLoop::Post(std::function<void()> task) {
  // The lock is held to the end, since the task may lead to the loop's destruction.
  const absl::MutexLock lock(&mutex_);
  if (tasks_.empty()) send(wake_writer_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  tasks_.push_back(std::move(task));
}

void SocketLoop::RunAndWait(const std::function<void()>& task) {
  absl::Notification done;
  Post([&] {
    task();
    done.Notify();
  });
  done.WaitForNotification();
}

void SocketLoop::AwaitTasks(SocketWait& wake) {
  wake.Start(wake_reader_.get(), SocketWait::Until::kReadable, absl::InfiniteDuration(),
             [this, &wake](bool /*is_ready*/) {
               char signal = 0;
               recv(wake_reader_.get(), &signal, 1, MSG_DONTWAIT);
               std::vector<std::function<void()>> tasks;
               {
                 const absl::MutexLock lock(&mutex_);
                 tasks.swap(tasks_);
               }
               for (std::function<void()>& task : tasks) std::exchange(task, nullptr)();
               AwaitTasks(wake);
             });
}

}  // namespace planetrace
