#include "tracer/agent/writer.h"

#include <linux/membarrier.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <new>
#include <span>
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
// A thread keeps its chunk until that is full, so one that writes less than this gets small ones.
constexpr int64_t kQuickBytesPerMs = 40;

// States are never freed, only reused, so walking this list is always safe.
std::atomic<ThreadState*> thread_states;
std::atomic<bool> any_gaps_are_new;  // Spares the control thread that walk.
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
  thread.used = thread.capacity = 0;
  thread.fills_chunks_quickly = false;
  thread.tracks_with_gaps = 0;
  const uint32_t writer_id = region.NewWriterId();
  thread.next_chunk = {.writer = writer_id, .sequence = 0};
  thread.gap_generation = thread.generation;
  thread.tag = (uint64_t{thread.generation} << 16 | (writer_id & 0xffff)) << 16;
  memset(thread.depth, 0, sizeof thread.depth);
}

void Seal(ThreadState& thread, abi::ChunkState state) {
  // This store must come before the look at the doorbell, so that a daemon which is rung finds the
  // chunk sealed. One that is just going to sleep misses it, and is rung for the next chunk.
  if (thread.chunk != nullptr) thread.chunk->state.store(state, std::memory_order_seq_cst);
  thread.chunk = nullptr;
  thread.used = thread.capacity = 0;
}

// Fills in the header of a claimed chunk and writes the gaps. Returns their size.
uint32_t BeginChunk(Region& region, uint32_t chunk, ThreadState::ChunkId id, uint32_t thread_id,
                    std::span<const abi::RecordHead> gaps) {
  abi::ChunkHeader& header = region.chunk_header(chunk);
  header.writer.store(id.writer, std::memory_order_relaxed);
  header.sequence.store(id.sequence, std::memory_order_relaxed);
  header.thread_id.store(thread_id, std::memory_order_relaxed);
  header.state.store(abi::ChunkState::kWriting, std::memory_order_release);
  memcpy(region.chunk_data(chunk), gaps.data(), gaps.size_bytes());
  header.length.store(gaps.size_bytes(), std::memory_order_release);
  return gaps.size_bytes();
}

std::span<const abi::RecordHead> CopyGaps(const ThreadState& thread, uint64_t tracks,
                                          abi::RecordHead (&records)[abi::kTracks]) {
  size_t count = 0;
  for (; tracks != 0; tracks &= tracks - 1) {
    const int track = std::countr_zero(tracks);
    records[count++] = {abi::RecordType::kGap, static_cast<abi::Track>(track),
                        thread.gaps[track].depth, 0, thread.gaps[track].ticks};
  }
  return {records, count};
}

// Writes the gaps as the thread's next chunk, unless the thread gets there first: whoever advances
// `next_chunk` has that number. The thread may write them again afterwards, which does no harm.
bool WriteGapsFor(ThreadState& thread, Region& region) {
  if (thread.gap_generation != region.generation()) return true;
  ThreadState::ChunkId id = thread.next_chunk;
  if (id.sequence == 0) return true;  // The daemon knows of no scope of this writer.
  abi::RecordHead records[abi::kTracks];
  const std::span<const abi::RecordHead> gaps = CopyGaps(thread, thread.tracks_with_gaps, records);
  const uint32_t thread_id = thread.thread_id;
  if (gaps.empty()) return true;
  const uint32_t chunk = region.ClaimChunk(gaps.size_bytes(), /*prefer_large=*/false);
  if (chunk == Region::kNoChunk) return false;
  if (!thread.next_chunk.compare_exchange_strong(id, {id.writer, id.sequence + 1})) {
    region.UnclaimChunk(chunk);
    return true;
  }
  BeginChunk(region, chunk, id, thread_id, gaps);
  region.chunk_header(chunk).state = abi::ChunkState::kSealed;
  region.RingDoorbell();
  return true;
}

// False if there was no room.
bool SealLastChunk() {
  const Writer writer;
  if (!writer) return true;
  // The daemon keeps a writer on its books until a chunk says that it has ended, if only an empty
  // one.
  if (writer.thread().chunk == nullptr && writer.thread().next_chunk.load().sequence > 0 &&
      writer.Reserve(1) == nullptr) {
    return false;
  }
  Seal(writer.thread(), abi::ChunkState::kSealedLast);
  ForgetBuffer(writer.thread());
  return true;
}

// Gives up a state that no thread writes through any more.
void ReleaseState(ThreadState& thread, bool is_sealed) {
  if (is_sealed) {
    thread.in_use = false;
    return;
  }
  thread.stands_in_for = thread.thread_id;
  thread.is_orphan = true;
  any_gaps_are_new = true;
}

void OnThreadExit(void* value) {
  auto& thread = *static_cast<ThreadState*>(value);
  bool is_sealed = true;
  if (thread.generation == active.generation.load()) {
    WriteOwnThreadName();
    is_sealed = SealLastChunk();
  }
  this_thread = nullptr;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  thread.writing = false;
  ReleaseState(thread, is_sealed);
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
  if (thread.chunk != nullptr) {
    thread.fills_chunks_quickly =
        (NowMs() - thread.chunk_taken_ms) * kQuickBytesPerMs < thread.capacity;
  }
  Seal(thread, abi::ChunkState::kSealed);
  Region& region = *thread.region;
  const size_t gap_bytes = std::popcount(thread.tracks_with_gaps.load()) * sizeof(abi::RecordHead);
  const uint32_t chunk = region.ClaimChunk(gap_bytes + size, thread.fills_chunks_quickly);
  region.RingDoorbell();
  if (chunk == Region::kNoChunk) return false;
  thread.chunk = &region.chunk_header(chunk);
  thread.data = region.chunk_data(chunk);
  thread.capacity = region.layout().ChunkBytes(chunk);
  thread.chunk_taken_ms = NowMs();
  const uint32_t thread_id = thread.stands_in_for != 0 ? thread.stands_in_for : ThreadId();
  thread.thread_id.store(thread_id, std::memory_order_relaxed);
  // The gaps are taken before the number, so that WriteGapsFor cannot put them after this chunk.
  abi::RecordHead records[abi::kTracks];
  const auto gaps = CopyGaps(thread, thread.tracks_with_gaps.exchange(0), records);
  ThreadState::ChunkId id = thread.next_chunk;
  while (!thread.next_chunk.compare_exchange_weak(id, {id.writer, id.sequence + 1})) {
  }
  thread.used = BeginChunk(region, chunk, id, thread_id, gaps);
  return true;
}

void Writer::HandOverChunk(bool next_is_large) const {
  Seal(*thread_, abi::ChunkState::kSealed);
  thread_->fills_chunks_quickly = next_is_large;
  region().RingDoorbell();
}

void RememberGap(ThreadState& thread, abi::Track track, uint16_t depth, uint64_t ticks) {
  const uint64_t bit = uint64_t{1} << static_cast<size_t>(track);
  ThreadState::Gap& gap = thread.gaps[static_cast<size_t>(track)];
  if ((thread.tracks_with_gaps & bit) != 0 && depth >= gap.depth) return;
  gap.ticks = ticks;
  gap.depth = depth;
  thread.tracks_with_gaps |= bit;
  thread.has_new_gaps = true;
  any_gaps_are_new = true;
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
  stand_in.fills_chunks_quickly = false;
  const WritingAs writing_as(stand_in);
  if (const Writer writer; writer) Seal(stand_in, abi::ChunkState::kSealed);
}

void ReleaseStandIn(ThreadState& stand_in) {
  bool is_sealed = true;
  if (stand_in.generation == active.generation.load()) {
    const WritingAs writing_as(stand_in);
    is_sealed = SealLastChunk();
  }
  ReleaseState(stand_in, is_sealed);
}

bool WriteGapsOfIdleThreads() {
  if (!any_gaps_are_new.exchange(false)) return true;
  Region* const region = active.region;
  bool all_are_written = true;
  for (ThreadState* state = thread_states.load(); state != nullptr; state = state->next) {
    if (state->is_orphan.exchange(false)) {
      ReleaseStandIn(*state);
      all_are_written &= !state->is_orphan;
    } else if (state->has_new_gaps.exchange(false) && region != nullptr &&
               !WriteGapsFor(*state, *region)) {
      state->has_new_gaps = true;
      any_gaps_are_new = true;
      all_are_written = false;
    }
  }
  return all_are_written;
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
    state->is_orphan = false;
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
  // The kernel refuses it where cores run without a tick (nohz_full). A store buffer drains by
  // itself within microseconds.
  if (syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0) != 0) usleep(10'000);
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

void GracePeriod::Begin() { next_ = thread_states.load(); }

bool GracePeriod::IsOver() {
  // A busy thread is between two records only for moments, so one look would seldom catch it.
  constexpr int kLooks = 256;
  for (int looks = 0; next_ != nullptr && looks < kLooks; ++looks) {
    for (; next_ != nullptr && !next_->writing; looks = 0) next_ = next_->next;
  }
  return next_ == nullptr;
}

}  // namespace planetrace::agent
