// How a thread puts records into the buffer. All of it is safe in a signal handler.
//
// Two numbers tell a thread that what it remembers is out of date. The generation changes with each
// buffer, and a scope's handle holds it. The epoch also changes with each period of the buffer's
// name table, and a cached name id holds it. A writer checks the epoch alone, which covers both.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "tracer/abi/records.h"
#include "tracer/abi/ticks.h"
#include "tracer/agent/region.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// What writers read of the buffer and its captures. It has whole pages to itself, which the kernel
// zeroes in a forked child, even one that runs no fork handlers.
struct alignas(65536) ActiveRecording {
  std::atomic<uint32_t> epoch;       // 0 with no buffer.
  std::atomic<uint32_t> generation;  // Likewise.
  // The union of what the started captures want. With none, both are 0 and no new event may begin.
  std::atomic<int> level;
  std::atomic<uint32_t> sources;
  std::atomic<bool> has_nvtx;
  std::atomic<bool> uses_monotonic_clock;
  std::atomic<int64_t> monotonic_shift_ns;
  std::atomic<Region*> region;
};
extern ActiveRecording active;

inline bool Recording(int level = 1) {
  return __builtin_expect(active.level.load(std::memory_order_relaxed) >= level, 0);
}
// Whether a capture that wants the source has started.
inline bool Recording(Source source) {
  return (active.sources.load(std::memory_order_relaxed) & BitOf(source)) != 0;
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
  std::atomic<uint32_t> epoch;  // The name ids that it writes are of this one.
  uint32_t used;                // Of the chunk.
  uint32_t capacity;
  char* data;
  abi::ChunkHeader* chunk;
  uint64_t tag;  // In each scope's handle: the generation and the writer.
  Region* region;
  uint32_t depth[abi::kTracks];

  uint32_t generation;     // The buffer that all the rest belongs to.
  uint32_t level_mask;     // All ones if its records carry levels, or else 0.
  uint32_t stands_in_for;  // A thread's id, or 0 in a thread's own state.
  bool fills_chunks_quickly;
  int64_t chunk_taken_ms;

  // The control thread may write a chunk of gaps for a thread that has gone idle, so it shares
  // these.
  struct alignas(8) ChunkId {
    uint32_t writer;
    uint32_t sequence;
  };
  struct Gap {
    std::atomic<uint16_t> depth;
    std::atomic<uint64_t> ticks;
  };
  std::atomic<ChunkId> next_chunk;
  std::atomic<uint32_t> gap_generation;    // The buffer that these belong to.
  std::atomic<uint32_t> thread_id;         // Of its last chunk.
  std::atomic<uint64_t> tracks_with_gaps;  // 0 while the thread has a chunk.
  Gap gaps[abi::kTracks];
  std::atomic<bool> has_new_gaps;
  // Its thread has ended without room to say so, and has left it to the control thread.
  std::atomic<bool> is_orphan;

  std::atomic<bool> in_use;
  ThreadState* next;
};
extern __thread ThreadState* this_thread __attribute__((tls_model("initial-exec")));

// The calling thread's hold on the buffer. False if there is none to write to, or if this is a
// signal handler that has interrupted another record.
//
//   Writer writer;
//   if (!writer) return;
//   if (char* to = writer.Reserve(size)) { ...; writer.Commit(size); } else { count the drop }
class Writer {
 public:
  Writer() : thread_(TryEnter()) {
    if (thread_ == nullptr) [[unlikely]] {
      thread_ = Enter();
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
  Accounts& accounts() const { return region().accounts(); }

  // A name's id is good for as long as this Writer lives, and for later ones of the same epoch. It
  // is 0 if the table has no room, and the record must then hold the name itself.
  uint32_t epoch() const { return thread_->epoch.load(std::memory_order_relaxed); }
  uint32_t InternName(std::string_view name) const {
    return region().names().Intern(region().PeriodOf(epoch()), name);
  }

  // Null when the memory is full. `size` is at most kMaxRecordBytes. Commit a multiple of 8.
  char* Reserve(size_t size) const {
    if (size > thread_->capacity - thread_->used && !NextChunk(*thread_, size)) [[unlikely]] {
      return nullptr;
    }
    return thread_->data + thread_->used;
  }
  void Commit(size_t size) const { Publish(*thread_, size); }

  // For a writer that chooses when to take a chunk, and of which size if both are free.
  bool Fits(size_t size) const { return size <= thread_->capacity - thread_->used; }
  void HandOverChunk(bool next_is_large) const;

  // The parts, for the fastest paths. This one is null unless the thread has written already.
  static ThreadState* TryEnter(ThreadState* thread = this_thread) {
    if (thread == nullptr || thread->writing.load(std::memory_order_relaxed)) return nullptr;
    thread->writing.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (thread->epoch.load(std::memory_order_relaxed) ==
        active.epoch.load(std::memory_order_relaxed)) {
      return thread;
    }
    Leave(*thread);
    return nullptr;
  }
  static void Publish(ThreadState& thread, size_t size) {
    thread.used += static_cast<uint32_t>(size);
    thread.chunk->length.store(thread.used, std::memory_order_release);
  }
  static void Leave(ThreadState& thread) { thread.writing.store(false, std::memory_order_release); }

 private:
  static ThreadState* Enter();
  static bool NextChunk(ThreadState& thread, size_t size);

  ThreadState* thread_;
};

// For an end that found no room: the track's scopes from `depth` up were over by `ticks`.
void RememberGap(ThreadState& thread, abi::Track track, uint16_t depth, uint64_t ticks);

// For an event that could get no Writer: counts it as dropped, unless there is no buffer.
void CountInterruptingEvent(Source source, int level);

// A second writer for a thread, through which another can record what that thread is too busy to.
// It must have its tracks to itself, and one user at a time. Null if there is no memory.
ThreadState* NewStandIn(uint32_t thread_id);
// Gives its chunk back, for when it will write nothing for a while.
void RestStandIn(ThreadState& stand_in);
// Once its thread has ended.
void ReleaseStandIn(ThreadState& stand_in);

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

// The rest is for the control thread.

void OpenRegion(Region& region);
// Returns once the daemon's pages are out of the process.
void CloseRegion(Region& region);
// Gives back the addresses of closed regions that a slow writer has left since.
void UnmapLingeringRegions();

// A thread writes its gaps with its next record. This does it for those that have written none
// since, or have ended. False if some still found no room.
bool WriteGapsOfIdleThreads();

// Makes every writer take its name ids from the table's next period, from its next record on.
void BeginNextEpoch(Region& region);
bool AnyWriterIsInEarlierEpoch();

// Tells when each record that was being written at its beginning is finished.
class GracePeriod {
 public:
  void Begin();
  // It never waits.
  bool IsOver();

 private:
  const ThreadState* next_ = nullptr;  // The first that has not been seen between two records.
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
