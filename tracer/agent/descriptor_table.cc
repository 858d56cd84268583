#include "tracer/agent/descriptor_table.h"

#include <sched.h>
#include <sys/mman.h>

#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"

namespace planetrace::agent {
namespace {

enum class Table : uint32_t { kPending, kOwn, kRefused };

struct OwnTableStart {
  void (*run)(void*);
  void* argument;
  pthread_t* thread;
  Watched<Table> table;
};

void UnshareAndRun(void* pointer) {
  auto& start = *static_cast<OwnTableStart*>(pointer);
  const auto run = start.run;
  void* const argument = start.argument;
  const bool is_own = syscall(kCloseRangeCall, 0U, ~0U, kCloseRangeUnshare) == 0;
  start.table.Set(is_own ? Table::kOwn : Table::kRefused);
  if (is_own) run(argument);
}

bool StartByCloseRange(OwnTableStart& start) {
  if (!StartThread(UnshareAndRun, &start, start.thread)) return false;
  start.table.WaitUntil([](Table table) { return table != Table::kPending; }, kNeverMs);
  if (start.table.Get() == Table::kOwn) return true;
  pthread_join(*start.thread, nullptr);
  return false;
}

// Runs with a copy of the job's table. Closing the copies leaves the job's files and locks alone.
int EmptyTableAndStart(void* pointer) {
  constexpr uint32_t kMostDescriptorsWithoutProc = 1 << 16;
  auto& start = *static_cast<OwnTableStart*>(pointer);
  const auto close_copy = [](uint32_t fd) {
    if (fd != 0) syscall(SYS_close, fd);
  };
  syscall(SYS_close, 0);  // The listing gets this number, even if the table was full.
  if (!ForEachNumberedEntry("/proc/thread-self/fd", close_copy)) {
    for (uint32_t fd = 0; fd < kMostDescriptorsWithoutProc; ++fd) close_copy(fd);
  }
  if (StartThread(start.run, start.argument, start.thread)) start.table.Set(Table::kOwn);
  return 0;
}

// For older kernels. unshare(CLONE_FILES) would be shorter, but Docker's seccomp profile forbids
// it. So a bare thread is cloned without CLONE_FILES, starts the real one, and ends. It borrows the
// caller's thread-local storage, which is safe because CLONE_VFORK suspends the caller meanwhile.
bool StartByClone(OwnTableStart& start) {
  constexpr size_t kBareStackBytes = 256 << 10;
  constexpr int kFlags =
      CLONE_VM | CLONE_FS | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM | CLONE_VFORK;
  auto* stack = static_cast<char*>(MapPrivate(kBareStackBytes));
  if (stack == nullptr) return false;
  const AllSignalsBlocked blocked;
  clone(EmptyTableAndStart, stack + kBareStackBytes, kFlags, &start);
  munmap(stack, kBareStackBytes);
  return start.table.Get() == Table::kOwn;
}

}  // namespace

bool StartThreadWithOwnDescriptors(void (*run)(void*), void* argument, pthread_t* joinable) {
  pthread_t thread{};
  OwnTableStart start{run, argument, &thread};
  const bool has_close_range = syscall(kCloseRangeCall, ~0U, ~0U, 0U) == 0;  // That range is empty.
  if (!(has_close_range && StartByCloseRange(start)) && !StartByClone(start)) return false;
  if (joinable != nullptr) {
    *joinable = thread;
  } else {
    pthread_detach(thread);
  }
  return true;
}

}  // namespace planetrace::agent
