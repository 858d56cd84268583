// What the kernel says of a process's threads, in /proc/PID/task and through their CPU clocks.
// Reading any of it leaves the threads undisturbed.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace planetrace::stacks {

// What samples lack where the kernel withholds a file, and the cure. `doctor` says the same.
extern const char kLacksThreadList[];
extern const char kLacksSystemCalls[];
extern const char kLacksCoreWaits[];

struct ThreadState {
  enum class Kind : uint8_t {
    kUnknown,   // /proc would not say.
    kRunnable,  // Running, or waiting for a core.
    kBlocked,
    kZombie,  // A main thread that has ended stays listed until the last thread ends.
    kGone,
  };

  Kind kind = Kind::kUnknown;
  // The rest is for kBlocked, and is left like this where it is unknown.
  int32_t system_call = -1;  // Also -1 outside any, as in a page fault.
  uintptr_t first_argument = 0;
  uintptr_t stack_pointer = 0;
  uintptr_t program_counter = 0;
};
// For the text of /proc/PID/task/TID/syscall.
ThreadState ParseSystemCallFile(std::string_view text);

// Totals since the thread began, from /proc/PID/task/TID/schedstat. The kernel adds to `run_ns` at
// its own timer ticks and when the thread leaves a core, and to the others when it gets one.
struct SchedulerTotals {
  int64_t run_ns = 0;
  int64_t wait_ns = 0;  // For a core.
  int64_t turns = 0;    // On a core.
};

// Names one thread, and holds the descriptors that are kept open for it.
struct ThreadHandle {
  uint32_t listed_id = 0;  // Its folder's name.
  uint32_t id = 0;         // As the process itself sees it. It differs in a pid namespace.
  int system_call_fd = -1;
  int scheduler_fd = -1;
};

class ThreadFiles {
 public:
  // `proc_fd` may be -1, where there is no /proc.
  ThreadFiles(int proc_fd, int32_t pid);
  ThreadFiles(const ThreadFiles&) = delete;
  ThreadFiles& operator=(const ThreadFiles&) = delete;
  ~ThreadFiles();

  bool can_list() const { return tasks_fd_ >= 0; }
  // Whether `Progress` is the thread's CPU time to the nanosecond. Only a process's own threads may
  // read those clocks, and gVisor advances them in steps of 10 ms.
  bool has_exact_clocks() const { return has_exact_clocks_; }
  // One of the texts above that has turned out to apply, once each. Null if there is no more.
  const char* TakeLack();

  // Far cheaper than a listing. It is 0 once the process has gone.
  size_t Count() const;
  // Calls `visit(context, listed_id)` for each thread.
  void List(void (*visit)(void*, uint32_t), void* context);
  // Empty if the thread has gone.
  std::optional<ThreadHandle> Find(uint32_t listed_id);

  ThreadState State(ThreadHandle& thread);
  std::optional<SchedulerTotals> Totals(ThreadHandle& thread);
  // A number that stays the same only while the thread does not run: its CPU time, to which a
  // nanosecond may be added for each of its turns. Empty if unknown.
  std::optional<int64_t> Progress(ThreadHandle& thread);
  // The CPU time of all threads, past and present, as the kernel last added it up.
  std::optional<int64_t> ProcessRunNs() const;
  // Empty if unknown.
  std::string_view Name(uint32_t listed_id, std::span<char> buffer);

  // Reading a file that is open already takes a fifth of the time. So files are kept open, up to
  // this many.
  void LimitDescriptors(uint32_t count) { most_open_ = count; }
  // For a thread that has become idle: closes the files that only a busy one needs.
  void Rest(ThreadHandle& thread);
  void Close(ThreadHandle& thread);

 private:
  enum class Lack : uint8_t { kNone, kFound, kTaken };

  int Open(uint32_t listed_id, const char* file);
  std::string_view Read(uint32_t listed_id, const char* file, std::span<char> buffer);
  std::string_view ReadAndKeep(uint32_t listed_id, const char* file, int& fd,
                               std::span<char> buffer);
  void CloseKept(int& fd);
  std::optional<int64_t> ReadThreadClock(uint32_t id) const;
  ThreadState StateWithoutSystemCall(const ThreadHandle& thread);

  const int32_t pid_;
  const bool is_this_process_;
  const int tasks_fd_;
  bool has_exact_clocks_ = false;
  bool ids_differ_ = false;
  bool has_seen_totals_ = false;
  uint32_t failed_totals_ = 0;
  uint32_t open_count_ = 0;
  uint32_t most_open_ = 64;
  Lack lacks_list_ = Lack::kNone;
  Lack lacks_system_calls_ = Lack::kNone;
  Lack lacks_totals_ = Lack::kNone;
};

}  // namespace planetrace::stacks
