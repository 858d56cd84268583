// Debian's Abseil is not built for ThreadSanitizer, which therefore cannot see its locks. In that
// build, these plain ones take their place in our programs. Libraries keep Abseil's own.

#include <sched.h>

#include <cstdlib>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

namespace {
constexpr absl::Duration kPollPause = absl::Microseconds(500);
}

absl::Mutex::~Mutex() = default;

void absl::Mutex::Lock() {
  while (mu_.exchange(1, std::memory_order_acquire) != 0) sched_yield();
}

void absl::Mutex::Unlock() { mu_.store(0, std::memory_order_release); }

bool absl::Mutex::AwaitWithDeadline(const Condition& condition, Time deadline) {
  for (; !condition.Eval(); Lock()) {
    if (Now() >= deadline) return false;
    Unlock();
    SleepFor(kPollPause);
  }
  return true;
}

bool absl::Mutex::AwaitWithTimeout(const Condition& condition, Duration timeout) {
  return AwaitWithDeadline(condition, Now() + timeout);
}

void absl::Mutex::LockWhen(const Condition& condition) {
  Lock();
  AwaitWithDeadline(condition, InfiniteFuture());
}

void absl::Mutex::Await(const Condition& condition) {
  AwaitWithDeadline(condition, InfiniteFuture());
}

bool absl::Mutex::LockWhenWithTimeout(const Condition& condition, Duration timeout) {
  Lock();
  return AwaitWithTimeout(condition, timeout);
}

void absl::Mutex::AssertHeld() const {
  if (mu_.load(std::memory_order_relaxed) == 0) abort();
}

void absl::ReleasableMutexLock::Release() { std::exchange(mu_, nullptr)->Unlock(); }

absl::CondVar::~CondVar() = default;

void absl::CondVar::SignalAll() { cv_.fetch_add(1, std::memory_order_relaxed); }

bool absl::CondVar::WaitWithTimeout(Mutex* mutex, Duration timeout) {
  const auto is_signalled = [this, seen = cv_.load(std::memory_order_relaxed)] {
    return cv_.load(std::memory_order_relaxed) != seen;
  };
  return !mutex->AwaitWithTimeout(Condition(&is_signalled), timeout);
}

absl::Notification::~Notification() = default;

void absl::Notification::Notify() { notified_yet_.store(true, std::memory_order_release); }

bool absl::Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  for (const Time deadline = Now() + timeout; !HasBeenNotified(); SleepFor(kPollPause)) {
    if (Now() >= deadline) return false;
  }
  return true;
}

void absl::Notification::WaitForNotification() const {
  WaitForNotificationWithTimeout(InfiniteDuration());
}
