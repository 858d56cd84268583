#include "tracer/agent/name_table.h"

namespace planetrace::agent {
namespace {

// An entry takes at most this part of a half. A half counts as nearly full once less than that is
// left, so a name never lacks room in a half that is not about to be replaced.
constexpr uint32_t kLargestEntryShare = 4;

}  // namespace

NameTable::NameTable(char* entries, uint32_t bytes) : entries_(entries), half_bytes_(bytes / 2) {
  // The start of each half stays empty, since no name may have id 0.
  for (Half& half : halves_) half.used_bytes = abi::kNameAlignment;
}

uint32_t NameTable::Add(uint32_t period, std::string_view name) {
  Half& half = halves_[period % 2];
  const auto size = static_cast<uint32_t>(name.size());
  const uint32_t entry = (sizeof size + size + abi::kNameAlignment - 1) & -abi::kNameAlignment;
  if (entry > half_bytes_ / kLargestEntryShare) return 0;
  uint32_t at = half.used_bytes.load(std::memory_order_relaxed);
  do {
    if (entry > half_bytes_ - at) return 0;
  } while (!half.used_bytes.compare_exchange_weak(at, at + entry, std::memory_order_relaxed));
  half.names.fetch_add(1, std::memory_order_relaxed);
  at += period % 2 * half_bytes_;
  memcpy(entries_ + at, &size, sizeof size);
  memcpy(entries_ + at + sizeof size, name.data(), size);
  return at / abi::kNameAlignment;
}

uint32_t NameTable::FindOrAdd(uint32_t period, std::string_view name, uint32_t hash) {
  constexpr uint32_t kMaxProbes = 16;
  for (uint32_t probe = 0; probe < kMaxProbes; ++probe) {
    const std::atomic_ref slot(halves_[period % 2].hash_slots[(hash + probe) % kHashSlots]);
    uint64_t seen = slot.load(std::memory_order_acquire);
    if (seen == 0) {
      const uint32_t id = Add(period, name);
      if (id != 0) slot.compare_exchange_strong(seen, uint64_t{hash} << 32 | id);
      return id;
    }
    const auto id = static_cast<uint32_t>(seen);
    if (seen >> 32 == hash && Equals(id, name)) return id;
  }
  return 0;
}

bool NameTable::IsNearlyFull(uint32_t period) const {
  const Half& half = halves_[period % 2];
  return half_bytes_ - half.used_bytes < half_bytes_ / kLargestEntryShare ||
         half.names > kHashSlots / 4 * 3;
}

void NameTable::BeginPeriod(uint32_t period) {
  Half& half = halves_[period % 2];
  if (half.names.exchange(0) != 0) {
    memset(half.recent_ids, 0, sizeof half.recent_ids);
    memset(half.hash_slots, 0, sizeof half.hash_slots);
  }
  half.used_bytes = abi::kNameAlignment;
}

}  // namespace planetrace::agent
