#include "server/recording/scheduler.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

namespace planetrace {
namespace {

class ThreadTask final : public Task {
 public:
  explicit ThreadTask(std::function<Pause()> step) : step_(std::move(step)) {}

  ~ThreadTask() override {
    {
      const absl::MutexLock lock(&mutex_);
      is_ending_ = true;
      Ring();
    }
    if (thread_.joinable()) thread_.join();
  }

  void Wake() override {
    const absl::MutexLock lock(&mutex_);
    is_woken_ = true;
    if (std::exchange(has_thread_, true)) return Ring();
    // The last thread has done all that it needs the lock for.
    if (thread_.joinable()) thread_.join();
    thread_ = std::thread([this] {
      while (TakeWake() && Sleep(step_())) {
      }
    });
  }

 private:
  void Ring() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (futex_ == nullptr) return;
    futex_->store(0);
    syscall(SYS_futex, futex_, FUTEX_WAKE, INT32_MAX);
  }

  bool TakeWake() {
    const absl::MutexLock lock(&mutex_);
    is_woken_ = false;
    futex_ = nullptr;  // The step may unmap it.
    return !is_ending_;
  }

  // False if the thread is to end.
  bool Sleep(Pause pause) {
    std::atomic<uint32_t>* const futex = pause.doorbell != nullptr ? pause.doorbell : &own_futex_;
    {
      const absl::MutexLock lock(&mutex_);
      if (is_woken_ || is_ending_ || pause.duration <= absl::ZeroDuration()) return true;
      if (pause.duration == absl::InfiniteDuration()) return has_thread_ = false;
      futex_ = futex;
      futex->store(1);
    }
    const timespec timeout = absl::ToTimespec(pause.duration);
    syscall(SYS_futex, futex, FUTEX_WAIT, 1, &timeout);
    futex->store(0);  // The job need not ring while the step runs.
    return true;
  }

  const std::function<Pause()> step_;
  std::atomic<uint32_t> own_futex_ = 0;

  absl::Mutex mutex_;
  std::atomic<uint32_t>* futex_ ABSL_GUARDED_BY(mutex_) = nullptr;  // What the thread sleeps on.
  bool is_woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_ending_ ABSL_GUARDED_BY(mutex_) = false;
  bool has_thread_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Task> Scheduler::NewTask(std::function<Pause()> step) {
  return std::make_unique<ThreadTask>(std::move(step));
}

}  // namespace planetrace
