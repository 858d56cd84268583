#include "tracer/stacks/thread_table.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace planetrace::stacks {
namespace {

constexpr int64_t kIdleAfterNs = 500'000'000;
// With fewer, asking each is as cheap as asking for their sum.
constexpr size_t kLeastIdleThreadsToSum = 24;
// The sampler's own thread runs on while it reads the clocks, so they never add up exactly.
constexpr int64_t kClockSumToleranceNs = 8'000;
// That tolerance can hide a very short run, so all threads are asked this often in any case.
constexpr int64_t kCheckIdleEveryNs = 1'000'000'000;
// A thread's run shows in the process's clock up to a kernel tick late. That would cost a pool
// whose threads take turns many of its samples, so after one has woken, all are asked for this
// long.
constexpr int64_t kWaryAfterWakeNs = 300'000'000;

}  // namespace

ThreadTable::ThreadTable(ThreadFiles& files) : files_(files) {}

ThreadTable::~ThreadTable() {
  for (SampledThread& thread : threads()) files_.Close(thread.handle);
  if (threads_ != nullptr) munmap(threads_, capacity_ * sizeof(SampledThread));
}

bool ThreadTable::CheckProgress(SampledThread& thread, int64_t now_ns) {
  const std::optional<int64_t> progress = files_.Progress(thread.handle);
  thread.advance_ns = progress ? *progress - thread.progress : SampledThread::kUnknownAdvance;
  if (thread.advance_ns == 0) {
    if (!thread.is_idle && now_ns - thread.last_ran_ns >= kIdleAfterNs) {
      thread.is_idle = true;
      files_.Rest(thread.handle);
    }
    return false;
  }
  if (progress) {
    if (!thread.is_left_out && thread.progress != 0) job_ns_ += thread.advance_ns;
    progress_sum_ += thread.advance_ns;
    thread.progress = *progress;
  }
  // Of a thread that is left out, all that matters is whether it is still there.
  thread.may_have_changed |= !thread.is_left_out || !progress;
  thread.last_ran_ns = now_ns;
  thread.is_idle = false;
  return true;
}

bool ThreadTable::IdleThreadsMayHaveRun(int64_t now_ns) {
  const std::optional<int64_t> process_ns = files_.ProcessRunNs();
  if (!process_ns) return true;
  const int64_t unexplained_ns = *process_ns - progress_sum_;
  if (llabs(unexplained_ns - unexplained_ns_) <= kClockSumToleranceNs &&
      now_ns - idle_checked_ns_ < kCheckIdleEveryNs) {
    return false;
  }
  unexplained_ns_ = unexplained_ns;
  idle_checked_ns_ = now_ns;
  return true;
}

int64_t ThreadTable::FindThoseThatRan(int64_t now_ns) {
  const auto own_id = files_.has_exact_clocks() ? static_cast<uint32_t>(syscall(SYS_gettid)) : 0;
  SampledThread* own = nullptr;
  size_t idle_count = 0;
  job_ns_ = 0;
  for (SampledThread& thread : threads()) {
    if (thread.handle.id == own_id) {
      own = &thread;
    } else if (thread.is_idle) {
      ++idle_count;
    } else {
      CheckProgress(thread, now_ns);
    }
  }
  if (own != nullptr) CheckProgress(*own, now_ns);  // Last, so that the process's clock is next.

  if (idle_count < kLeastIdleThreadsToSum || now_ns - idle_woke_ns_ < kWaryAfterWakeNs ||
      IdleThreadsMayHaveRun(now_ns)) {
    for (SampledThread& thread : threads()) {
      if (thread.is_idle && CheckProgress(thread, now_ns)) idle_woke_ns_ = now_ns;
    }
  }
  return job_ns_;
}

bool ThreadTable::Refresh(int64_t now_ns) {
  size_t kept = 0;
  for (SampledThread& thread : threads()) {
    if (thread.is_gone) {
      files_.Close(thread.handle);
      progress_sum_ -= thread.progress;
    } else if (&threads_[kept++] != &thread) {
      threads_[kept - 1] = thread;
    }
  }
  size_ = kept;
  if (!files_.can_list() || size_ == kMaxThreads || files_.Count() == size_) return false;

  auto add = [this, now_ns](uint32_t listed_id) { Add(listed_id, now_ns); };
  files_.List([](void* pointer, uint32_t id) { (*static_cast<decltype(add)*>(pointer))(id); },
              &add);
  return size_ > kept;
}

void ThreadTable::Add(uint32_t listed_id, int64_t now_ns) {
  const auto listed_id_of = [](const SampledThread& thread) { return thread.handle.listed_id; };
  const size_t place =
      std::ranges::lower_bound(threads(), listed_id, {}, listed_id_of) - threads().begin();
  if (place < size_ && listed_id_of(threads_[place]) == listed_id) return;
  const std::optional<ThreadHandle> handle = files_.Find(listed_id);
  if (!handle) return;
  if (!MakeRoom()) {
    has_overflowed_ = true;
    return;
  }
  std::copy_backward(threads_ + place, threads_ + size_, threads_ + size_ + 1);
  ++size_;
  threads_[place] = {.handle = *handle, .last_ran_ns = now_ns, .found_ns = now_ns};
  CheckProgress(threads_[place], now_ns);
}

// The table is not on the heap, since a thread's first malloc makes glibc reserve 64 MiB.
bool ThreadTable::MakeRoom() {
  constexpr size_t kFirstCapacity = 64;
  if (size_ < capacity_) return true;
  if (capacity_ == kMaxThreads) return false;
  const size_t capacity = std::max(2 * capacity_, kFirstCapacity);
  const size_t bytes = capacity * sizeof(SampledThread);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return false;
  madvise(memory, bytes, MADV_DONTFORK);
  std::copy_n(threads_, size_, static_cast<SampledThread*>(memory));
  if (threads_ != nullptr) munmap(threads_, capacity_ * sizeof(SampledThread));
  threads_ = static_cast<SampledThread*>(memory);
  capacity_ = capacity;
  return true;
}

}  // namespace planetrace::stacks
