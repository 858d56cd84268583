#include "client/async/worker_pool.h"

#include <thread>

#include "client/async/event_loop.h"

namespace planetrace {

WorkerPool& WorkerPool::ForNetwork() {
  static WorkerPool& pool = *new WorkerPool(8);
  return pool;
}

WorkerPool& WorkerPool::ForFiles() {
  static WorkerPool& pool = *new WorkerPool(4);
  return pool;
}

Task<> WorkerPool::Run(absl::FunctionRef<void()> work) {
  Wakeup done;
  EventLoop::Current().Submit(*this, [&] {
    work();
    done.SetFromAnyThread();
  });
  co_await done.Wait();
}

void WorkerPool::Add(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  if (jobs_.size() > idle_threads_ && threads_ < max_threads_) {
    ++threads_;
    std::thread([this] { Work(); }).detach();
  }
  has_job_.notify_one();
}

void WorkerPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_threads_;
    has_job_.wait(lock, [this] { return !jobs_.empty(); });
    --idle_threads_;
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    lock.lock();
  }
}

}  // namespace planetrace
