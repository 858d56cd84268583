#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "tracer/abi/shared_memory.h"
#include "tracer/agent/hash.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// The agent's side of a buffer's table of names, whose two halves are filled in turn
// (abi/shared_memory.h). name_rotation.h decides when a period ends.
//
// It must be constructed in zeroed memory. Its hash tables are left as they are, so that their
// pages cost nothing until they are used.
class NameTable {
 public:
  NameTable(char* entries, uint32_t bytes);

  // The name's id in that period, which is added unless it is there already. 0 if there is no room.
  // It is safe on any thread and in a signal handler.
  uint32_t Intern(uint32_t period, std::string_view name) {
    const uint32_t hash = HashOf(name);
    const std::atomic_ref recent(halves_[period % 2].recent_ids[hash / kHashSlots % kRecentIds]);
    uint32_t id = recent.load(std::memory_order_acquire);
    if (id != 0 && Equals(id, name)) [[likely]] {
      return id;
    }
    id = FindOrAdd(period, name, hash);
    recent.store(id, std::memory_order_release);
    return id;
  }

  bool IsNearlyFull(uint32_t period) const;
  // Empties the period's half. No thread may still use the period that had it before.
  void BeginPeriod(uint32_t period);

 private:
  static constexpr uint32_t kHashSlots = 1 << 15;
  static constexpr uint32_t kRecentIds = 1 << 10;

  struct Half {
    std::atomic<uint32_t> used_bytes;
    std::atomic<uint32_t> names;
    // The hash table is so large that a busy job's caches and TLB seldom hold the slot that is
    // needed. So the last id for each of fewer hashes is kept on about one page, or 0.
    uint32_t recent_ids[kRecentIds];
    uint64_t hash_slots[kHashSlots];  // A name's hash above its id, or 0.
  };

  uint32_t Add(uint32_t period, std::string_view name);
  uint32_t FindOrAdd(uint32_t period, std::string_view name, uint32_t hash);
  bool Equals(uint32_t id, std::string_view name) const {
    constexpr size_t kWord = 8;
    const char* const entry = entries_ + size_t{id} * abi::kNameAlignment;
    const char* const text = entry + sizeof(uint32_t);
    uint32_t size = 0;
    memcpy(&size, entry, sizeof size);
    if (size != name.size()) return false;
    if (size < kWord || size > 2 * kWord) return memcmp(text, name.data(), size) == 0;
    // Most operators' names are this short, and the compiler makes no call for these two.
    return memcmp(text, name.data(), kWord) == 0 &&
           memcmp(text + size - kWord, name.data() + size - kWord, kWord) == 0;
  }

  char* const entries_;
  const uint32_t half_bytes_;
  Half halves_[2];
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
