// The memory that one process shares with the daemon for as long as any capture records it. An
// agent lives as long as its job, so nothing here may change: new fields go where zeros were.
//
//   | Header | ChunkHeader[] | name table | small chunks | large chunks | accounts: Header[] |
//   |<------------------------------ the buffer ----------------------->|
//
// A chunk goes round:
//
//   kFree --a thread, by CAS--> kClaimed --it, once it has filled in the header--> kWriting
//     ^                                                                               |
//     +--the daemon, having read it all-- kSealed or kSealedLast <--the same thread---+
//
// The thread appends records (records.h) and publishes `length` after each. The daemon may read up
// to `length` at any time, and trusts nothing that it reads. It may itself keep chunks in kClaimed,
// so that a large buffer takes little memory while little is recorded.
//
// Captures share the records, but each has an account of its own: a Header that holds its window,
// its losses and its notes. kPrepare (messages.h) says where that is. Where it does not, the
// buffer's Header is the account too.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace planetrace::abi {

inline constexpr uint32_t kAbiVersion = 1;
inline constexpr uint32_t kSmallChunkBytes = 4 << 10;
inline constexpr uint32_t kLargeChunkBytes = 128 << 10;
inline constexpr uint32_t kMinBufferBytes = 256 << 10;
inline constexpr uint32_t kMaxBufferBytes = 32 << 20;

enum class ClockKind : uint32_t {
  kCounter = 0,    // The TSC, or Arm's virtual counter.
  kMonotonic = 1,  // CLOCK_MONOTONIC as the daemon sees it, in nanoseconds.
};

// What is worth counting but is no dropped event.
enum class Tally : uint32_t {
  kShortenedTexts = 0,
  kUnknownGpuRecords = 1,
  kGpuRecordsWithoutTimes = 2,
  kCuptiDrops = 3,      // Also in `dropped`.
  kUntimedGpuWork = 4,  // Likewise.
};
inline constexpr uint32_t kTallySlots = 16;

enum class NoteKind : uint32_t {
  kUnwritten = 0,
  kRemark = 1,  // Nothing is missing.
  kLoss = 2,    // Makes the process partial. The text says what is missing, and the cure.
};

struct Note {
  std::atomic<NoteKind> kind;  // Written last.
  char text[508];
};
inline constexpr uint32_t kNoteSlots = 31;

// Each field belongs either to the buffer or to an account, and only one end writes it.
struct Header {
  // The buffer's. The daemon sets these before the agent gets the memory.
  uint32_t version;
  ClockKind clock;
  int64_t wall_minus_monotonic_ns;  // Lets an agent in a time namespace undo its shift.

  // An account's, from the daemon. Only drops inside this window count.
  alignas(64) std::atomic<uint64_t> start_ticks;
  std::atomic<uint64_t> stop_ticks;
  // The buffer's, from the daemon.
  std::atomic<uint64_t> heartbeat;       // An agent that sees it stand still stops by itself.
  std::atomic<uint32_t> names_released;  // See the name table below.

  // The buffer's. Both ends write these two. The first spares a writer the search when no chunk is
  // free. The second is a futex, which the daemon sets to 1 before it sleeps on it. A writer that
  // needs a new chunk and finds 1 there stores 0 and wakes the daemon.
  alignas(64) std::atomic<int32_t> free_chunks;
  std::atomic<uint32_t> doorbell;

  // An account's, from the agent.
  alignas(64) std::atomic<uint64_t> dropped;
  alignas(64) std::atomic<uint32_t> exited;  // If the process ends now, nothing was cut off.
  std::atomic<uint32_t> notes_taken;         // More than kNoteSlots if a loss found no slot.
  std::atomic<uint64_t> tallies[kTallySlots];
  std::atomic<uint64_t> started_ticks;    // When it began to record.
  std::atomic<uint32_t> tracers_started;  // And its tracers have too, or were given up on.
  // The buffer's, from the agent.
  std::atomic<uint32_t> expects_gpu_work;  // Device events will ask for the scopes from here on.
  std::atomic<uint32_t> names_retired;     // See the name table below.
  // An account's, from the agent.
  alignas(512) Note notes[kNoteSlots];
};
static_assert(sizeof(Header) == 16384 && offsetof(Header, start_ticks) == 64 &&
              offsetof(Header, free_chunks) == 128 && offsetof(Header, dropped) == 192 &&
              offsetof(Header, exited) == 256 && offsetof(Header, tallies) == 264 &&
              offsetof(Header, started_ticks) == 392 && offsetof(Header, notes) == 512);
static_assert(offsetof(Header, names_released) == 88 && offsetof(Header, doorbell) == 132 &&
              offsetof(Header, names_retired) == 408);

// How many captures an agent serves at once. Account N is N Headers past the end of the buffer.
inline constexpr uint32_t kMaxAccounts = 64;

enum class ChunkState : uint32_t {
  kFree = 0,
  kClaimed = 1,
  kWriting = 2,
  kSealed = 3,
  kSealedLast = 4,  // Its thread has ended.
};

struct alignas(64) ChunkHeader {
  std::atomic<ChunkState> state;
  std::atomic<uint32_t> length;
  std::atomic<uint32_t> writer;    // Unique in the buffer, which a thread id is not.
  std::atomic<uint32_t> sequence;  // Counts the writer's chunks from 0.
  std::atomic<uint32_t> thread_id;
};
static_assert(sizeof(ChunkHeader) == 64 && offsetof(ChunkHeader, thread_id) == 16);

// An entry of the name table is a uint32_t size and the bytes. Its id is its offset divided by
// kNameAlignment, and no name has id 0.
//
// The table has two halves, so that a job can go on making new names for months. Names are added
// in periods, counted from 0, and period N fills half N % 2.
//
//   1. When its half is nearly full and `names_released` equals N, the agent begins period N + 1.
//   2. Once no thread can still write an id of period N, it sets `names_retired` to N + 1.
//   3. Once the daemon has read every record that was written before that, it forgets the names of
//      period N and sets `names_released` to N + 1. Their half may now be filled again.
//
// While there is no room for a name, it is copied into each record that has it.
inline constexpr uint32_t kNameAlignment = 16;

// Where things are in a buffer of a given size. Small chunks are numbered before large ones.
struct Layout {
  constexpr explicit Layout(uint32_t total)
      : total_bytes(total),
        names_bytes(total / 16 / kSmallChunkBytes * kSmallChunkBytes),
        small_chunks(total / 8 / kSmallChunkBytes),
        names_at(RoundUp(sizeof(Header) + sizeof(ChunkHeader) * 2 * small_chunks)),
        large_at(names_at + names_bytes + small_chunks * kSmallChunkBytes),
        chunks(small_chunks + (total - large_at) / kLargeChunkBytes) {}

  constexpr uint32_t ChunkBytes(uint32_t chunk) const {
    return chunk < small_chunks ? kSmallChunkBytes : kLargeChunkBytes;
  }
  constexpr uint32_t ChunkAt(uint32_t chunk) const {
    return chunk < small_chunks ? names_at + names_bytes + chunk * kSmallChunkBytes
                                : large_at + (chunk - small_chunks) * kLargeChunkBytes;
  }
  static ChunkHeader* ChunkHeadersOf(Header* header) {
    return reinterpret_cast<ChunkHeader*>(header + 1);
  }

  uint32_t total_bytes;
  uint32_t names_bytes;
  uint32_t small_chunks;
  uint32_t names_at;
  uint32_t large_at;
  uint32_t chunks;

 private:
  static constexpr uint32_t RoundUp(size_t bytes) {
    return (bytes + kSmallChunkBytes - 1) / kSmallChunkBytes * kSmallChunkBytes;
  }
};
static_assert(Layout(kMaxBufferBytes).names_at == 147456 &&
              Layout(kMaxBufferBytes).large_at == 6438912 &&
              Layout(kMaxBufferBytes).chunks == 1024 + 206);
static_assert(Layout(kMinBufferBytes).chunks == 8 + 1);

}  // namespace planetrace::abi
