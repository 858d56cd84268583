#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "client/async/task.h"

namespace planetrace {

// A few threads for work that would block an EventLoop. They start as needed, and last as long as
// the process. There are two pools, so that a slow name server does not hold up the disk.
class WorkerPool {
 public:
  // For resolving names and opening tunnels.
  static WorkerPool& ForNetwork();
  // For reading, converting and syncing files.
  static WorkerPool& ForFiles();

  // Calls `work` on one of the threads. Meanwhile the loop's other tasks go on.
  Task<> Run(absl::FunctionRef<void()> work);

 private:
  friend class EventLoop;

  explicit WorkerPool(size_t max_threads) : max_threads_(max_threads) {}
  void Add(std::function<void()> job);
  void Work();

  const size_t max_threads_;
  std::mutex mutex_;  // For all below.
  std::condition_variable has_job_;
  std::deque<std::function<void()>> jobs_;
  size_t threads_ = 0;
  size_t idle_threads_ = 0;
};

}  // namespace planetrace
