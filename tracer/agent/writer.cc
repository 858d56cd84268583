#include "tracer/agent/writer.h"

#include <linux/membarrier.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "tracer/agent/names.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {

ActiveRecording active;
__thread ThreadState* this_thread __attribute__((tls_model("initial-exec")));

namespace {

// What a ThreadState has for its generation and its epoch while it belongs to no buffer.
constexpr uint32_t kNoBuffer = ~0U;
constexpr size_t kThreadStatesPerMapping = 32;

// States are never freed, only reused, so walking this list is always safe.
std::atomic<ThreadState*> thread_states;
pthread_key_t thread_exit_key;
bool has_thread_exit_key;
// Closed, but a thread was stopped in the middle of a record. Only the control thread uses these.
Region* lingering_regions[16];

void ForgetBuffer(ThreadState& thread) {
  thread.generation = kNoBuffer;
  thread.epoch = kNoBuffer;
}

ThreadState* ClaimThreadState() {
  for (ThreadState* state = thread_states.load(); state != nullptr; state = state->next) {
    if (!state->in_use.load(std::memory_order_relaxed) && !state->in_use.exchange(true)) {
      return state;
    }
  }
  auto* states =
      static_cast<ThreadState*>(MapPrivate(kThreadStatesPerMapping * sizeof(ThreadState)));
  if (states == nullptr) return nullptr;
  for (size_t i = 0; i + 1 < kThreadStatesPerMapping; ++i) states[i].next = &states[i + 1];
  states[0].in_use = true;
  ThreadState*& tail = states[kThreadStatesPerMapping - 1].next;
  tail = thread_states.load();
  while (!thread_states.compare_exchange_weak(tail, states)) {
  }
  return states;
}

ThreadState* RegisterThread() {
  ThreadState* state = ClaimThreadState();
  if (state == nullptr) return nullptr;
  ForgetBuffer(*state);
  state->stands_in_for = 0;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  // A signal handler may have got there first.
  ThreadState* earlier = nullptr;
  if (!std::atomic_ref(this_thread).compare_exchange_strong(earlier, state)) {
    state->in_use = false;
    return earlier;
  }
  if (has_thread_exit_key) pthread_setspecific(thread_exit_key, state);
  return state;
}

void JoinBuffer(ThreadState& thread, Region& region) {
  thread.generation = region.generation();
  thread.region = &region;
  thread.level_mask = region.tags_levels() ? ~0U : 0;
  thread.chunk = nullptr;
  thread.used = thread.capacity = thread.next_sequence = 0;
  thread.tracks_with_gaps = 0;
  thread.writer_id = region.NewWriterId();
  thread.tag = (uint64_t{thread.generation} << 16 | (thread.writer_id & 0xffff)) << 16;
  memset(thread.depth, 0, sizeof thread.depth);
}

void Seal(ThreadState& thread, abi::ChunkState state) {
  // This store must come before the look at the doorbell, so that a daemon which is rung finds the
  // chunk sealed. One that is just going to sleep misses it, and is rung for the next chunk.
  if (thread.chunk != nullptr) thread.chunk->state.store(state, std::memory_order_seq_cst);
  thread.chunk = nullptr;
  thread.used = thread.capacity = 0;
}

void SealLastChunk() {
  const Writer writer;
  if (!writer) return;
  // The daemon keeps a writer on its books until a chunk says that it has ended, if only an empty
  // one.
  if (writer.thread().chunk == nullptr && writer.thread().next_sequence > 0) writer.Reserve(1);
  Seal(writer.thread(), abi::ChunkState::kSealedLast);
  ForgetBuffer(writer.thread());
}

void OnThreadExit(void* value) {
  auto& thread = *static_cast<ThreadState*>(value);
  if (thread.generation == active.generation.load()) {
    WriteOwnThreadName();
    SealLastChunk();
  }
  this_thread = nullptr;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  thread.writing = false;
  thread.in_use = false;
}

bool AnyThreadIsWriting() {
  for (const ThreadState* state = thread_states.load(); state != nullptr; state = state->next) {
    if (state->writing.load(std::memory_order_acquire)) return true;
  }
  return false;
}

}  // namespace

uint64_t MonotonicTicks() {
  return abi::ReadClockNs(CLOCK_MONOTONIC) +
         active.monotonic_shift_ns.load(std::memory_order_relaxed);
}

ThreadState* Writer::Enter() {
  if (active.generation.load(std::memory_order_acquire) == 0) return nullptr;
  const KeepErrno keep_errno;
  ThreadState* thread = this_thread != nullptr ? this_thread : RegisterThread();
  if (thread == nullptr) return nullptr;
  if (thread->writing.exchange(true)) return nullptr;
  Region* region = active.region.load();
  if (region == nullptr) {
    Leave(*thread);
    return nullptr;
  }
  if (thread->generation != region->generation()) JoinBuffer(*thread, *region);
  thread->epoch = region->epoch();
  return thread;
}

bool Writer::NextChunk(ThreadState& thread, size_t size) {
  Seal(thread, abi::ChunkState::kSealed);
  Region& region = *thread.region;
  const size_t gap_bytes = std::popcount(thread.tracks_with_gaps) * sizeof(abi::RecordHead);
  const uint32_t chunk = region.ClaimChunk(gap_bytes + size, thread.next_sequence > 0);
  region.RingDoorbell();
  if (chunk == Region::kNoChunk) return false;
  thread.chunk = &region.chunk_header(chunk);
  thread.data = region.chunk_data(chunk);
  thread.capacity = region.layout().ChunkBytes(chunk);
  thread.chunk->writer.store(thread.writer_id, std::memory_order_relaxed);
  thread.chunk->sequence.store(thread.next_sequence++, std::memory_order_relaxed);
  const uint32_t thread_id = thread.stands_in_for != 0 ? thread.stands_in_for : ThreadId();
  thread.chunk->thread_id.store(thread_id, std::memory_order_relaxed);
  thread.chunk->state.store(abi::ChunkState::kWriting, std::memory_order_release);
  for (uint64_t& tracks = thread.tracks_with_gaps; tracks != 0; tracks &= tracks - 1) {
    memcpy(thread.data + thread.used, &thread.gaps[std::countr_zero(tracks)],
           sizeof(abi::RecordHead));
    Publish(thread, sizeof(abi::RecordHead));
  }
  return true;
}

void CountInterruptingEvent(Source source, int level) {
  // The record that was interrupted keeps the region mapped.
  if (this_thread == nullptr || !this_thread->writing) return;
  if (Region* region = active.region.load()) region->accounts().CountDrop(source, level, Ticks());
}

ThreadState* NewStandIn(uint32_t thread_id) {
  ThreadState* state = ClaimThreadState();
  if (state == nullptr) return nullptr;
  ForgetBuffer(*state);
  state->stands_in_for = thread_id;
  return state;
}

void RestStandIn(ThreadState& stand_in) {
  if (stand_in.generation != active.generation.load()) return;
  const WritingAs writing_as(stand_in);
  if (const Writer writer; writer) Seal(stand_in, abi::ChunkState::kSealed);
}

void ReleaseStandIn(ThreadState& stand_in) {
  if (stand_in.generation == active.generation.load()) {
    const WritingAs writing_as(stand_in);
    SealLastChunk();
  }
  stand_in.in_use = false;
}

void InitializeWriters() {
  has_thread_exit_key = pthread_key_create(&thread_exit_key, OnThreadExit) == 0;
  madvise(&active, sizeof active, MADV_WIPEONFORK);
}

void ResetWritersAfterFork() {
  active.level = 0;
  active.sources = 0;
  active.epoch = 0;
  active.generation = 0;
  active.region = nullptr;
  std::ranges::fill(lingering_regions, nullptr);  // A child does not inherit their pages.
  for (ThreadState* state = thread_states.load(); state != nullptr; state = state->next) {
    ForgetBuffer(*state);
    state->writing = false;
    state->in_use = state == this_thread;
  }
}

void OpenRegion(Region& region) {
  // Less than this is the wall clock being slewed, not a time namespace.
  constexpr int64_t kLeastShiftNs = 50'000'000;
  const abi::Header& header = region.header();
  const int64_t shift_ns = abi::ReadClockNs(CLOCK_REALTIME) - abi::ReadClockNs(CLOCK_MONOTONIC) -
                           header.wall_minus_monotonic_ns;
  active.monotonic_shift_ns = llabs(shift_ns) < kLeastShiftNs ? 0 : shift_ns;
  active.uses_monotonic_clock = header.clock == abi::ClockKind::kMonotonic;
  active.region = &region;
  active.generation = region.generation();
  active.epoch = region.epoch();
}

void CloseRegion(Region& region) {
  constexpr int64_t kPatienceMs = 200;
  active.epoch = 0;
  active.generation = 0;
  active.region = nullptr;
  region.Detach();
  // Every writer's flag must be visible before it is read. On x86 the new mapping has seen to that,
  // by interrupting each core that runs the process, and a seccomp filter may forbid this call.
#ifndef __x86_64__
  syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0);
#endif
  for (const int64_t deadline_ms = NowMs() + kPatienceMs; AnyThreadIsWriting(); usleep(500)) {
    if (NowMs() <= deadline_ms) continue;
    // With no free place, the addresses stay reserved for good.
    Region** place = std::ranges::find(lingering_regions, nullptr);
    if (place != std::end(lingering_regions)) *place = &region;
    return;
  }
  region.Unmap();
}

void UnmapLingeringRegions() {
  for (Region*& region : lingering_regions) {
    if (region != nullptr && !AnyThreadIsWriting()) std::exchange(region, nullptr)->Unmap();
  }
}

void BeginNextEpoch(Region& region) {
  region.AdvanceEpoch();
  active.epoch = region.epoch();
}

bool AnyWriterIsInEarlierEpoch() {
  for (const ThreadState* state = thread_states.load(); state != nullptr; state = state->next) {
    if (state->writing && state->epoch != active.epoch) return true;
  }
  return false;
}

void GracePeriod::Begin(int64_t deadline_ms) {
  next_ = thread_states.load();
  deadline_ms_ = deadline_ms;
}

bool GracePeriod::IsOver(int64_t now_ms) {
  // A busy thread is between two records only for moments, so one look would seldom catch it.
  constexpr int kLooks = 256;
  for (int looks = 0; next_ != nullptr && looks < kLooks; ++looks) {
    for (; next_ != nullptr && !next_->writing; looks = 0) next_ = next_->next;
  }
  return next_ == nullptr || now_ms >= deadline_ms_;
}

}  // namespace planetrace::agent
