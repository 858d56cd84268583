// The few system services that the agent uses. It links libc alone.
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdint>

#include "tracer/abi/ticks.h"

namespace planetrace::agent {

inline int64_t NowMs() { return abi::ReadClockNs(CLOCK_MONOTONIC) / 1'000'000; }

inline uint32_t ThreadId() { return static_cast<uint32_t>(syscall(SYS_gettid)); }

// For code that runs on the job's threads and makes system calls.
class KeepErrno {
 public:
  ~KeepErrno() { errno = saved_; }

 private:
  int saved_ = errno;
};

// A value that threads can wait on. Unlike a mutex, it is safe in a signal handler and after fork.
template <typename Value>
class Watched {
  static_assert(sizeof(Value) == sizeof(uint32_t));

 public:
  Value Get() const { return value_.load(); }
  void Set(Value value) {
    value_.store(value);
    Wake();
  }
  bool Replace(Value expected, Value value) {
    if (!value_.compare_exchange_strong(expected, value)) return false;
    Wake();
    return true;
  }

  void Add(Value change) {
    value_.fetch_add(change);
    Wake();
  }

  // False if `deadline_ms`, as NowMs counts, came first.
  template <typename Predicate>
  bool WaitUntil(Predicate&& holds, int64_t deadline_ms) const {
    for (Value seen = Get(); !holds(seen); seen = Get()) {
      const int64_t left_ms = deadline_ms - NowMs();
      if (left_ms <= 0) return false;
      SleepWhile(seen, {left_ms / 1000, left_ms % 1000 * 1'000'000});
    }
    return true;
  }

  // It may also return early for no reason.
  void SleepWhile(Value value, const timespec& patience) const {
    const KeepErrno keep_errno;
    syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, static_cast<uint32_t>(value), &patience);
  }

 private:
  void Wake() {
    const KeepErrno keep_errno;
    syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  std::atomic<Value> value_{};
};

inline constexpr int64_t kNeverMs = INT64_MAX / 2;

// Zeroed memory that does not come from the job's heap. Null on failure.
void* MapPrivate(size_t bytes);

// The control thread's descriptors have the same numbers as the job's. They never go through libc's
// functions, where another preloaded library, such as an I/O tracer or a sanitizer, would take
// them for the job's.
inline void CloseOwnFile(int fd) { syscall(SYS_close, fd); }

// These two take a descriptor, so they are for the control thread, which has a table of its own.
// Neither uses the heap: a thread's first malloc makes glibc reserve 64 MiB of address space.

// Reads the start of a file, or from `offset` on. Returns the bytes read.
size_t ReadSmallFile(const char* path, char* data, size_t capacity, off_t offset = 0);
// Visits the entries of a folder in /proc whose names are numbers. False if it cannot be opened.
bool ForEachNumberedEntry(const char* folder, void (*visit)(uint32_t number));

}  // namespace planetrace::agent
