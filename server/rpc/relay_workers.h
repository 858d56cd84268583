// The few threads that all connections of a relay share. None runs until it is needed.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "proto/sockets/socket_loop.h"

namespace planetrace {

// Thread-safe.
class RelayWorkers {
 public:
  ~RelayWorkers();

  // Where the bytes are copied.
  absl::StatusOr<SocketLoop*> Loop();

  // Runs a task that may wait for a name server, which the loop must never do.
  void LookUp(std::function<void()> task);

 private:
  void RunLookups();
  bool HasWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return is_stopping_ || !lookups_.empty();
  }

  absl::Mutex mutex_;
  std::unique_ptr<SocketLoop> loop_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::function<void()>> lookups_ ABSL_GUARDED_BY(mutex_);
  size_t unfinished_lookups_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> lookup_threads_;  // It grows under `mutex_`.
};

}  // namespace planetrace
