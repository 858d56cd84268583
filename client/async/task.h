// A coroutine that gives a T. It begins when it is awaited, and runs on an EventLoop.
//
//   Task<absl::Status> Greet(HostLink& link) {
//     CO_RETURN_IF_ERROR(co_await link.Start(request, timeout));
//     co_await Sleep(absl::Seconds(1));
//     co_return absl::OkStatus();
//   }
//
// What is passed by reference must outlive the task. g++ 12 miscompiles some uses of co_await, so
// keep it out of conditions, and give a name to any lambda or braced aggregate that goes with it.
#pragma once

#include <coroutine>
#include <exception>
#include <optional>
#include <utility>

#include "absl/status/status.h"

#define CO_RETURN_IF_ERROR(expression)    \
  do {                                    \
    absl::Status failure = (expression);  \
    if (!failure.ok()) co_return failure; \
  } while (false)

namespace planetrace {

template <typename T>
class TaskResult {
 public:
  void return_value(T value) { value_.emplace(std::move(value)); }
  T Take() { return *std::move(value_); }

 private:
  std::optional<T> value_;
};

template <>
class TaskResult<void> {
 public:
  void return_void() {}
  void Take() {}
};

template <typename T = void>
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct ResumeCaller : std::suspend_always {
    std::coroutine_handle<> await_suspend(Handle self) noexcept { return self.promise().caller; }
  };
  struct promise_type : TaskResult<T> {
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    ResumeCaller final_suspend() noexcept { return {}; }
    void unhandled_exception() { std::terminate(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  ~Task() {
    if (handle_) handle_.destroy();
  }

  bool await_ready() const { return false; }
  std::coroutine_handle<> await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    return handle_;
  }
  T await_resume() { return handle_.promise().Take(); }

 private:
  friend class EventLoop;

  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace planetrace
