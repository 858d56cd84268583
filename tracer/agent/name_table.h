#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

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
  uint32_t Intern(uint32_t period, std::string_view name);

  bool IsNearlyFull(uint32_t period) const;
  // Empties the period's half. No thread may still use the period that had it before.
  void BeginPeriod(uint32_t period);

 private:
  static constexpr uint32_t kHashSlots = 1 << 15;

  struct Half {
    std::atomic<uint32_t> used_bytes;
    std::atomic<uint32_t> names;
    uint64_t hash_slots[kHashSlots];  // A name's hash above its id, or 0.
  };

  uint32_t Add(uint32_t period, std::string_view name);
  bool Equals(uint32_t id, std::string_view name) const;

  char* const entries_;
  const uint32_t half_bytes_;
  Half halves_[2];
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
