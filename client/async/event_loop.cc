#include "client/async/event_loop.h"

#include <algorithm>

#include "client/async/worker_pool.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

thread_local EventLoop* current_loop = nullptr;

}  // namespace

EventLoop& EventLoop::Real() {
  static thread_local EventLoop loop;
  return loop;
}

EventLoop& EventLoop::Current() { return *current_loop; }

int64_t EventLoop::NowNs() const { return ClientNowNs(); }

int64_t EventLoop::NsAfter(absl::Duration wait) const {
  const int64_t now_ns = NowNs();
  return now_ns + std::min(absl::ToInt64Nanoseconds(wait), kNoDeadline - now_ns);
}

void EventLoop::RunUntil(absl::FunctionRef<bool()> is_done, int64_t deadline_ns) {
  EventLoop* const outer = std::exchange(current_loop, this);
  while (!is_done() && NowNs() < deadline_ns) {
    if (RunOnce()) continue;
    Idle(timers_.empty() ? deadline_ns : std::min(deadline_ns, timers_.begin()->first));
  }
  current_loop = outer;
}

void EventLoop::RunFor(absl::Duration duration) {
  RunUntil([] { return false; }, NsAfter(duration));
}

bool EventLoop::RunOnce() {
  // The time is read first. An answer that came before a timeout then wins over it, however long
  // the loop has been busy.
  const int64_t now_ns = NowNs();
  std::vector<std::function<void()>> posted;
  {
    const std::lock_guard lock(mutex_);
    posted.swap(posted_);
  }
  for (const std::function<void()>& action : posted) action();
  const std::vector<std::coroutine_handle<>> ready = std::exchange(ready_, {});
  for (const std::coroutine_handle<> task : ready) task.resume();
  bool has_run = !posted.empty() || !ready.empty();
  for (size_t left = timers_.size();
       left > 0 && !timers_.empty() && timers_.begin()->first <= now_ns; --left) {
    const std::coroutine_handle<> task = timers_.begin()->second;
    timers_.erase(timers_.begin());
    task.resume();
    has_run = true;
  }
  return has_run;
}

void EventLoop::Post(std::function<void()> action) {
  // The lock is held to the end, since the loop may be destroyed once it has seen the action.
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(action));
  has_posted_.notify_one();
}

void EventLoop::Submit(WorkerPool& pool, std::function<void()> job) { pool.Add(std::move(job)); }

void EventLoop::Idle(int64_t deadline_ns) {
  constexpr int64_t kLongestWaitNs = 3'600'000'000'000;  // So that no sum overflows.
  const std::chrono::nanoseconds wait(std::min(deadline_ns - NowNs(), kLongestWaitNs));
  std::unique_lock lock(mutex_);
  has_posted_.wait_for(lock, wait, [this] { return !posted_.empty(); });
}

void Wakeup::Set() {
  is_set_ = true;
  if (!timer_) return;
  loop_.ready_.push_back((*timer_)->second);
  loop_.timers_.erase(*timer_);
  timer_.reset();
}

void Wakeup::SetFromAnyThread() {
  loop_.Post([this] { Set(); });
}

Task<> Sleep(absl::Duration duration) {
  Wakeup never;
  co_await never.Wait(EventLoop::Current().NsAfter(duration));
}

// A coroutine that nobody awaits, and that frees itself at its end.
struct TaskGroup::Detached {
  struct promise_type {
    Detached get_return_object() {
      return {std::coroutine_handle<promise_type>::from_promise(*this)};
    }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };

  std::coroutine_handle<> handle;
};

TaskGroup::Detached TaskGroup::Own(Task<> task) {
  co_await task;
  if (--running_ == 0) emptied_.Set();
}

void TaskGroup::Start(Task<> task) {
  ++running_;
  loop_.ready_.push_back(Own(std::move(task)).handle);
}

Task<> TaskGroup::Join() {
  while (running_ != 0) co_await emptied_.Wait();
}

void TaskGroup::RunAll() {
  loop_.RunUntil([this] { return running_ == 0; });
}

}  // namespace planetrace
