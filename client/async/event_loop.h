// Runs any number of tasks on one thread. A task runs until it awaits something, so tasks share
// data without locks, and none may block. The loop runs only while its thread is in Run, RunFor or
// RunUntil; in between, that thread may look at the tasks' data as well.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "client/async/task.h"

namespace planetrace {

inline constexpr int64_t kNoDeadline = INT64_MAX;

class WorkerPool;

class EventLoop {
 public:
  // The calling thread's own loop, which goes by ClientNowNs. Tests have one with simulated time.
  static EventLoop& Real();
  // The loop that is running the calling task.
  static EventLoop& Current();

  virtual ~EventLoop() = default;

  // Nanoseconds since 1970. It never steps.
  virtual int64_t NowNs() const;
  int64_t NsAfter(absl::Duration wait) const;

  void RunUntil(absl::FunctionRef<bool()> is_done, int64_t deadline_ns = kNoDeadline);
  void RunFor(absl::Duration duration);

  template <typename T>
  T Run(Task<T> task) {
    ready_.push_back(task.handle_);
    RunUntil([&task] { return task.handle_.done(); });
    return task.await_resume();
  }

  // Has the loop's thread call `action`. This is the one method that other threads may call.
  void Post(std::function<void()> action);

  virtual void Submit(WorkerPool& pool, std::function<void()> job);

 protected:
  // Returns at the deadline, or when something has been posted.
  virtual void Idle(int64_t deadline_ns);

 private:
  friend class Wakeup;
  friend class TaskGroup;

  // False if there was nothing to do.
  bool RunOnce();

  std::vector<std::coroutine_handle<>> ready_;
  std::multimap<int64_t, std::coroutine_handle<>> timers_;

  std::mutex mutex_;
  std::condition_variable has_posted_;
  std::vector<std::function<void()>> posted_;  // Under `mutex_`.
};

// Wakes the one task that waits for it. If none does, it stays set until the next Wait.
class Wakeup {
 public:
  struct [[nodiscard]] Awaiter {
    bool await_ready() const { return wakeup->is_set_; }
    void await_suspend(std::coroutine_handle<> task) const {
      wakeup->timer_ = wakeup->loop_.timers_.emplace(deadline_ns, task);
    }
    bool await_resume() const {
      wakeup->timer_.reset();
      return std::exchange(wakeup->is_set_, false);
    }

    Wakeup* wakeup;
    int64_t deadline_ns;
  };

  explicit Wakeup(EventLoop& loop = EventLoop::Current()) : loop_(loop) {}
  Wakeup(const Wakeup&) = delete;

  void Set();
  // The wakeup must live until a Wait has seen this.
  void SetFromAnyThread();

  // Gives false if the deadline came first.
  Awaiter Wait(int64_t deadline_ns = kNoDeadline) { return {this, deadline_ns}; }

 private:
  EventLoop& loop_;
  bool is_set_ = false;
  std::optional<decltype(EventLoop::timers_)::iterator> timer_;  // Set while a task waits.
};

Task<> Sleep(absl::Duration duration);

// Tasks that run side by side. All must have ended before the group is destroyed.
class TaskGroup {
 public:
  explicit TaskGroup(EventLoop& loop = EventLoop::Current()) : loop_(loop), emptied_(loop) {}

  void Start(Task<> task);
  size_t running() const { return running_; }

  // A task waits for the group with Join, and the loop's thread with RunAll.
  Task<> Join();
  void RunAll();

 private:
  struct Detached;
  Detached Own(Task<> task);

  EventLoop& loop_;
  Wakeup emptied_;
  size_t running_ = 0;
};

}  // namespace planetrace
