#pragma once

#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace planetrace {

// Remembers at least the last `capacity` ids that were added, and at most twice as many.
template <typename Value>
class RecentMap {
 public:
  explicit RecentMap(size_t capacity) : capacity_(capacity) {}

  void Put(uint64_t id, Value value) {
    if (newer_.size() >= capacity_) older_ = std::exchange(newer_, {});
    newer_.insert_or_assign(id, std::move(value));
  }

  // Null if it is unknown or forgotten. Valid until the next Put.
  const Value* Find(uint64_t id) const {
    for (const auto* map : {&newer_, &older_}) {
      if (const auto found = map->find(id); found != map->end()) return &found->second;
    }
    return nullptr;
  }

 private:
  size_t capacity_;
  absl::flat_hash_map<uint64_t, Value> newer_;
  absl::flat_hash_map<uint64_t, Value> older_;
};

}  // namespace planetrace
