#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "tracer/abi/shared_memory.h"

namespace planetrace::agent {

// The agent's side of one capture's shared memory. No method blocks or takes a lock.
class Region {
 public:
  static constexpr uint32_t kNoChunk = ~0U;

  // Null, with errno set, on failure. `generation` is never 0 and fits 24 bits.
  // With `populate`, all pages are mapped now, so that no event waits for a page fault.
  static Region* Map(int memfd, uint32_t generation, bool populate = true);
  // Swaps the shared pages for private ones, so that a writer that was preempted does no harm.
  void Detach();
  // Only once no thread can still be writing.
  void Unmap();

  uint32_t generation() const { return generation_; }
  abi::Header& header() const { return *reinterpret_cast<abi::Header*>(shared_); }
  const abi::Layout& layout() const { return layout_; }
  abi::ChunkHeader& chunk_header(uint32_t chunk) const {
    return abi::Layout::ChunkHeadersOf(&header())[chunk];
  }
  char* chunk_data(uint32_t chunk) const { return shared_ + layout_.ChunkAt(chunk); }

  uint32_t NewWriterId() { return writers_.fetch_add(1, std::memory_order_relaxed); }
  // Takes a chunk of at least `bytes`, of the size preferred if one is free.
  uint32_t ClaimChunk(size_t bytes, bool prefer_large);

  // Both return 0 when there is no room. The second finds a name that is there already.
  uint32_t AddName(std::string_view name);
  uint32_t InternName(std::string_view name);

  void CountDropAt(uint64_t ticks) const;
  void Count(abi::Tally tally, uint64_t count) const;
  void AddNote(abi::NoteKind kind, const char* text) const;

 private:
  static constexpr uint32_t kInternSlots = 1 << 15;

  Region(char* shared, uint32_t bytes, uint32_t generation)
      : shared_(shared), layout_(bytes), generation_(generation) {}
  uint32_t ClaimAmong(uint32_t first, uint32_t count, std::atomic<uint32_t>& cursor) const;
  bool NameEquals(uint32_t id, std::string_view name) const;

  char* const shared_;
  const abi::Layout layout_;
  const uint32_t generation_;
  std::atomic<uint32_t> writers_{0};
  std::atomic<uint32_t> small_cursor_{0};
  std::atomic<uint32_t> large_cursor_{0};
  std::atomic<uint32_t> names_used_{abi::kNameAlignment};
  std::atomic<uint64_t> interned_[kInternSlots];  // A hash above a name's id.
};

}  // namespace planetrace::agent
