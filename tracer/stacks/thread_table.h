// The threads that a sampler knows, and which of them have run since it last looked.
//
// A thread that has not run has not changed, and its CPU clock says so for a third of a
// microsecond. Where many threads have long been idle, even that is saved. The process's CPU clock
// is the sum of its threads', so while the busy ones account for all of its advance, no idle one
// has run.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "tracer/abi/stack_records.h"
#include "tracer/stacks/core_share.h"
#include "tracer/stacks/thread_files.h"

namespace planetrace::stacks {

struct SampledThread {
  static constexpr int64_t kUnknownAdvance = INT64_MAX;

  ThreadHandle handle;

  // The table's part.
  int64_t progress = 0;    // See ThreadFiles::Progress.
  int64_t advance_ns = 0;  // Of that, since the tick before.
  int64_t last_ran_ns = 0;
  bool is_idle = false;
  bool may_have_changed = true;  // The sampler clears this once it has written the thread's sample.

  // The sampler's part.
  bool is_left_out = false;       // It is the agent's own, or a zombie.
  bool is_gone = false;           // The table drops it.
  bool has_woken = false;         // Since its first sample.
  abi::Activity activity{};       // Of the last sample that was written. 0 before the first.
  uint64_t sample_hash = 0;       // Likewise.
  int64_t sampled_progress = -1;  // At its last sample. -1 if unknown.
  CoreShare core_share;
  uint64_t name_hash = 0;
  int64_t found_ns = 0;
  int64_t sampled_ns = 0;
  int64_t name_due_ns = 0;
};

class ThreadTable {
 public:
  static constexpr size_t kMaxThreads = 1 << 15;

  explicit ThreadTable(ThreadFiles& files);
  ThreadTable(const ThreadTable&) = delete;
  ThreadTable& operator=(const ThreadTable&) = delete;
  ~ThreadTable();

  // Valid until a thread is added or dropped.
  std::span<SampledThread> threads() { return {threads_, size_}; }
  // Whether a thread was ever left out for want of room.
  bool has_overflowed() const { return has_overflowed_; }

  // Sets `may_have_changed` of the threads that have run. Returns the CPU time that they have used,
  // without that of those which are left out.
  int64_t FindThoseThatRan(int64_t now_ns);
  // Drops the threads that are gone, and adds new ones. Returns whether it has added any.
  bool Refresh(int64_t now_ns);
  // Does nothing for a thread that it has.
  void Add(uint32_t listed_id, int64_t now_ns);

 private:
  // Returns whether the thread may have run.
  bool CheckProgress(SampledThread& thread, int64_t now_ns);
  bool IdleThreadsMayHaveRun(int64_t now_ns);
  bool MakeRoom();

  ThreadFiles& files_;
  SampledThread* threads_ = nullptr;  // Sorted by `listed_id`.
  size_t size_ = 0;
  size_t capacity_ = 0;
  bool has_overflowed_ = false;

  int64_t job_ns_ = 0;
  int64_t progress_sum_ = 0;  // Of all threads.
  // The process's CPU time less that sum, when the idle threads were last checked.
  int64_t unexplained_ns_ = 0;
  int64_t idle_checked_ns_ = 0;
  int64_t idle_woke_ns_ = 0;
};

}  // namespace planetrace::stacks
