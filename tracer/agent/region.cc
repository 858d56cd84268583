#include "tracer/agent/region.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstring>
#include <new>

#include "tracer/agent/hash.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

// The Region itself lives in private pages in front of the shared ones. Any page size divides this.
constexpr size_t kPrivateBytes = 320 << 10;
static_assert(sizeof(Region) <= kPrivateBytes);

}  // namespace

Region* Region::Map(int memfd, uint32_t generation, bool populate) {
  struct stat file {};
  if (fstat(memfd, &file) != 0) return nullptr;
  if (file.st_size < abi::kMinBufferBytes || file.st_size > abi::kMaxBufferBytes) {
    errno = EINVAL;
    return nullptr;
  }
  const auto bytes = static_cast<uint32_t>(file.st_size);
  auto* memory = static_cast<char*>(MapPrivate(kPrivateBytes + bytes));
  if (memory == nullptr) return nullptr;
  madvise(memory, kPrivateBytes + bytes, MADV_DONTFORK);
  char* shared = memory + kPrivateBytes;
  const int flags = MAP_SHARED | MAP_FIXED | (populate ? MAP_POPULATE : 0);
  if (mmap(shared, bytes, PROT_READ | PROT_WRITE, flags, memfd, 0) == MAP_FAILED) {
    const KeepErrno keep_errno;
    munmap(memory, kPrivateBytes + bytes);
    return nullptr;
  }
  madvise(shared, bytes, MADV_DONTFORK);
  return new (memory) Region(shared, bytes, generation);
}

void Region::Detach() {
  // On failure the shared pages stay, which is as safe.
  (void)mmap(shared_, layout_.total_bytes, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
}

void Region::Unmap() { munmap(this, kPrivateBytes + layout_.total_bytes); }

uint32_t Region::ClaimAmong(uint32_t first, uint32_t count, std::atomic<uint32_t>& cursor) const {
  uint32_t at = cursor.load(std::memory_order_relaxed);
  for (uint32_t tries = 0; tries < count; ++tries, ++at) {
    if (at >= count) at = 0;
    std::atomic<abi::ChunkState>& state = chunk_header(first + at).state;
    abi::ChunkState seen = state.load(std::memory_order_relaxed);
    if (seen == abi::ChunkState::kFree &&
        state.compare_exchange_strong(seen, abi::ChunkState::kClaimed, std::memory_order_acquire)) {
      cursor.store(at + 1, std::memory_order_relaxed);
      header().free_chunks.fetch_sub(1, std::memory_order_relaxed);
      return first + at;
    }
  }
  return kNoChunk;
}

uint32_t Region::ClaimChunk(size_t bytes, bool prefer_large) {
  if (header().free_chunks.load(std::memory_order_relaxed) <= 0) return kNoChunk;
  const uint32_t small = layout_.small_chunks;
  const auto claim = [&](bool large) {
    if (large) return ClaimAmong(small, layout_.chunks - small, large_cursor_);
    return bytes <= abi::kSmallChunkBytes ? ClaimAmong(0, small, small_cursor_) : kNoChunk;
  };
  const uint32_t chunk = claim(prefer_large);
  return chunk != kNoChunk ? chunk : claim(!prefer_large);
}

uint32_t Region::AddName(std::string_view name) {
  const auto size = static_cast<uint32_t>(name.size());
  const uint32_t entry = (sizeof size + size + abi::kNameAlignment - 1) & -abi::kNameAlignment;
  uint32_t at = names_used_.load(std::memory_order_relaxed);
  do {
    if (name.size() > layout_.names_bytes / 8 || entry > layout_.names_bytes - at) return 0;
  } while (!names_used_.compare_exchange_weak(at, at + entry, std::memory_order_relaxed));
  char* to = shared_ + layout_.names_at + at;
  memcpy(to, &size, sizeof size);
  memcpy(to + sizeof size, name.data(), size);
  return at / abi::kNameAlignment;
}

bool Region::NameEquals(uint32_t id, std::string_view name) const {
  const char* entry = shared_ + layout_.names_at + size_t{id} * abi::kNameAlignment;
  uint32_t size = 0;
  memcpy(&size, entry, sizeof size);
  return size == name.size() && memcmp(entry + sizeof size, name.data(), size) == 0;
}

uint32_t Region::InternName(std::string_view name) {
  constexpr uint32_t kMaxProbes = 8;
  const uint32_t hash = HashOf(name);
  for (uint32_t probe = 0; probe < kMaxProbes; ++probe) {
    std::atomic<uint64_t>& slot = interned_[(hash + probe) % kInternSlots];
    uint64_t seen = slot.load(std::memory_order_acquire);
    if (seen == 0) {
      const uint32_t id = AddName(name);
      if (id != 0) slot.compare_exchange_strong(seen, uint64_t{hash} << 32 | id);
      return id;
    }
    const auto id = static_cast<uint32_t>(seen);
    if (seen >> 32 == hash && NameEquals(id, name)) return id;
  }
  return 0;
}

void Region::CountDropAt(uint64_t ticks) const {
  abi::Header& shared = header();
  if (ticks >= shared.start_ticks.load(std::memory_order_relaxed) &&
      ticks <= shared.stop_ticks.load(std::memory_order_relaxed)) {
    shared.dropped.fetch_add(1, std::memory_order_relaxed);
  }
}

void Region::Count(abi::Tally tally, uint64_t count) const {
  header().tallies[static_cast<uint32_t>(tally)].fetch_add(count, std::memory_order_relaxed);
}

void Region::AddNote(abi::NoteKind kind, const char* text) const {
  for (const abi::Note& note : header().notes) {
    if (note.kind.load() == kind && strncmp(note.text, text, sizeof note.text - 1) == 0) return;
  }
  const uint32_t slot = header().notes_taken.fetch_add(1);
  if (slot >= abi::kNoteSlots) return;
  abi::Note& note = header().notes[slot];
  memcpy(note.text, text, strnlen(text, sizeof note.text - 1));
  note.kind.store(kind);
}

}  // namespace planetrace::agent
