// One thread that serves any number of sockets. Both ends of a tunnel copy their bytes on it.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "proto/base/file.h"

struct event;
struct event_base;

namespace planetrace {

class SocketLoop;

// Calls back once, when a descriptor is ready or some time has passed. It belongs to the loop's
// thread. Destroying it cancels the wait, and the callback itself may do so.
class SocketWait {
 public:
  enum class Until { kReadable, kWritable, kTimeout };
  using Callback = std::function<void(bool is_ready)>;

  explicit SocketWait(SocketLoop& loop);
  SocketWait(const SocketWait&) = delete;
  SocketWait& operator=(const SocketWait&) = delete;
  ~SocketWait();

  // Takes the place of a wait that is still running.
  void Start(int fd, Until until, absl::Duration timeout, Callback callback);

 private:
  event* const event_;
  Callback callback_;
};

class SocketLoop {
 public:
  static absl::StatusOr<std::unique_ptr<SocketLoop>> Start();
  // Runs the tasks that were posted, and ends the thread. No SocketWait may be left after those.
  ~SocketLoop();

  // Tasks run on the loop's thread in the order of posting, and must not block. Thread-safe.
  void Post(std::function<void()> task);
  // For any thread but the loop's.
  void RunAndWait(const std::function<void()>& task);

 private:
  friend class SocketWait;

  SocketLoop(event_base* base, UniqueFd wake_reader, UniqueFd wake_writer);
  void AwaitTasks(SocketWait& wake);

  event_base* const base_;
  const UniqueFd wake_reader_;
  const UniqueFd wake_writer_;
  absl::Mutex mutex_;
  std::vector<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace planetrace
