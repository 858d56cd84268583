// How a thread puts records into the running capture. All of it is safe in a signal handler.
#pragma once

#include <atomic>
#include <cstdint>

#include "tracer/abi/records.h"
#include "tracer/abi/ticks.h"
#include "tracer/agent/region.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// What writers read of the running capture. It has whole pages to itself, which the kernel zeroes
// in a forked child, even one that runs no fork handlers.
struct alignas(65536) ActiveCapture {
  std::atomic<uint32_t> generation;  // 0 with none.
  std::atomic<int> level;            // 0 outside the time in which new events may begin.
  std::atomic<bool> uses_monotonic_clock;
  std::atomic<int64_t> monotonic_shift_ns;
  std::atomic<Region*> region;
};
extern ActiveCapture active;

inline bool Recording(int level = 1) {
  return __builtin_expect(active.level.load(std::memory_order_relaxed) >= level, 0);
}

uint64_t MonotonicTicks();
inline uint64_t Ticks() {
  if (active.uses_monotonic_clock.load(std::memory_order_relaxed)) [[unlikely]] {
    return MonotonicTicks();
  }
  return abi::ReadCounter();
}

struct alignas(64) ThreadState {
  // While it is set, the region is not unmapped, and a signal handler on this thread keeps out.
  std::atomic<bool> writing;
  uint32_t generation;  // The capture that the rest belongs to.
  uint32_t used;        // Of the chunk.
  uint32_t capacity;
  char* data;
  abi::ChunkHeader* chunk;
  uint64_t tag;  // In each scope's handle: the generation and the writer.
  Region* region;
  uint32_t depth[abi::kTracks];

  uint32_t stands_in_for;  // A thread's id, or 0 in a thread's own state.
  uint32_t writer_id;
  uint32_t next_sequence;
  uint64_t tracks_with_gaps;
  abi::RecordHead gaps[abi::kTracks];

  std::atomic<bool> in_use;
  ThreadState* next;
};
extern __thread ThreadState* this_thread __attribute__((tls_model("initial-exec")));

// The calling thread's hold on the running capture. False if there is none to write to.
//
//   Writer writer;
//   if (!writer) return;
//   if (char* to = writer.Reserve(size)) { ...; writer.Commit(size); } else { count the drop }
class Writer {
 public:
  // With kEvent, an event is counted as dropped if the thread is in the middle of another record.
  enum class Purpose { kEvent, kOther };

  explicit Writer(Purpose purpose = Purpose::kEvent) : thread_(TryEnter()) {
    if (thread_ == nullptr) [[unlikely]] {
      thread_ = Enter(purpose);
    }
  }
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() {
    if (thread_ != nullptr) Leave(*thread_);
  }

  explicit operator bool() const { return thread_ != nullptr; }
  ThreadState& thread() const { return *thread_; }
  Region& region() const { return *thread_->region; }

  // Null when the memory is full. `size` is at most kMaxRecordBytes. Commit a multiple of 8.
  char* Reserve(size_t size) const {
    if (size > thread_->capacity - thread_->used && !NextChunk(*thread_, size)) [[unlikely]] {
      return nullptr;
    }
    return thread_->data + thread_->used;
  }
  void Commit(size_t size) const { Publish(*thread_, size); }

  // The parts, for the fastest paths. This one is null unless the thread has written already.
  static ThreadState* TryEnter(ThreadState* thread = this_thread) {
    if (thread == nullptr || thread->writing.load(std::memory_order_relaxed)) return nullptr;
    thread->writing.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (thread->generation == active.generation.load(std::memory_order_relaxed)) return thread;
    Leave(*thread);
    return nullptr;
  }
  static void Publish(ThreadState& thread, size_t size) {
    thread.used += static_cast<uint32_t>(size);
    thread.chunk->length.store(thread.used, std::memory_order_release);
  }
  static void Leave(ThreadState& thread) { thread.writing.store(false, std::memory_order_release); }

 private:
  static ThreadState* Enter(Purpose purpose);
  static bool NextChunk(ThreadState& thread, size_t size);

  ThreadState* thread_;
};

// A second writer for a thread, through which another can record what that thread is too busy to.
// It must have its tracks to itself, and one user at a time. Null if there is no memory.
ThreadState* NewStandIn(uint32_t thread_id);
void ReleaseStandIn(ThreadState& stand_in, bool thread_has_ended);

// While it lives, what the calling thread records goes through `stand_in`.
class WritingAs {
 public:
  explicit WritingAs(ThreadState& stand_in) {
    this_thread = &stand_in;
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  WritingAs(const WritingAs&) = delete;
  WritingAs& operator=(const WritingAs&) = delete;
  ~WritingAs() {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    this_thread = own_;
  }

 private:
  ThreadState* own_ = this_thread;
};

// Once, before any other call.
void InitializeWriters();
void ResetWritersAfterFork();

void OpenRegion(Region& region);
// Returns once the daemon's pages are out of the process.
void CloseRegion(Region& region);
// Gives back the addresses of closed regions that a slow writer has left since.
void UnmapLingeringRegions();

}  // namespace planetrace::agent

#pragma GCC visibility pop
