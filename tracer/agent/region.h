#pragma once

#include <atomic>
#include <cstdint>

#include "tracer/abi/shared_memory.h"
#include "tracer/agent/accounts.h"
#include "tracer/agent/name_table.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// The agent's side of the memory that it shares with the daemon: a buffer, and the accounts of the
// captures that read it. No method blocks or takes a lock.
class Region {
 public:
  static constexpr uint32_t kNoChunk = ~0U;

  struct Options {
    int64_t buffer_bytes = 0;  // Accounts follow the buffer. With 0 it is all of the memfd.
    bool populate = true;      // Maps the buffer's pages now, so that no event waits for a fault.
    bool tags_levels = false;  // See abi::kShortLevelShift.
  };

  // Null, with errno set, on failure.
  static Region* Map(int memfd, const Options& options);
  // Swaps the shared pages for private ones, so that a writer that was preempted does no harm.
  void Detach();
  // Only once no thread can still be writing.
  void Unmap();

  // Tells this region from the process's earlier ones. It is never 0, and fits 23 bits.
  uint32_t generation() const { return generation_; }
  // Changes with each region and with each period of its name table, and is never 0.
  uint32_t epoch() const { return epoch_; }
  uint32_t PeriodOf(uint32_t epoch) const { return epoch - first_epoch_; }
  void AdvanceEpoch();

  bool tags_levels() const { return tags_levels_; }
  abi::Header& header() const { return *reinterpret_cast<abi::Header*>(shared_); }
  const abi::Layout& layout() const { return layout_; }
  abi::ChunkHeader& chunk_header(uint32_t chunk) const {
    return abi::Layout::ChunkHeadersOf(&header())[chunk];
  }
  char* chunk_data(uint32_t chunk) const { return shared_ + layout_.ChunkAt(chunk); }
  NameTable& names() { return names_; }
  Accounts& accounts() { return accounts_; }
  // One of the accounts that follow the buffer. Null if there is none of that number.
  abi::Header* FindAccount(int64_t number) const;
  // False under a daemon that gives out none. The buffer's Header is then the one capture's
  // account.
  bool has_accounts() const { return FindAccount(0) != nullptr; }

  uint32_t NewWriterId() { return writers_.fetch_add(1, std::memory_order_relaxed); }
  // Takes a chunk of at least `bytes`, of the size preferred if one is free.
  uint32_t ClaimChunk(size_t bytes, bool prefer_large);
  // For a chunk that was claimed but is not needed after all.
  void UnclaimChunk(uint32_t chunk) const;
  // Wakes the daemon if it is asleep.
  void RingDoorbell() const;

 private:
  Region(char* shared, uint32_t buffer_bytes, uint32_t shared_bytes, bool tags_levels);
  uint32_t ClaimAmong(uint32_t first, uint32_t count, std::atomic<uint32_t>& cursor) const;

  char* const shared_;
  const uint32_t shared_bytes_;
  const abi::Layout layout_;
  const bool tags_levels_;
  const uint32_t generation_;
  const uint32_t first_epoch_;
  std::atomic<uint32_t> epoch_;
  std::atomic<uint32_t> writers_{0};
  std::atomic<uint32_t> small_cursor_{0};
  std::atomic<uint32_t> large_cursor_{0};
  Accounts accounts_;
  NameTable names_;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
