// Shares the daemon's --buffer-budget among the processes of one capture.
#pragma once

#include <algorithm>
#include <cstdint>

#include "tracer/abi/shared_memory.h"

namespace planetrace {

// Nobody knows how many processes will start in mid-capture: each epoch may bring a hundred loader
// workers. So a quarter of the budget is only ever given out in buffers of the least size.
class BufferBudget {
 public:
  explicit BufferBudget(uint64_t bytes) : left_(bytes), reserve_(bytes / 4) {}

  // The share of each of `count` processes that are there at the start. One share is kept back.
  uint64_t FirstShare(uint64_t count) const { return Spare() / (count + 1); }
  // Each latecomer gets less, since more may follow. `count` processes are recording already.
  uint64_t LateShare(uint64_t count) const { return Spare() / (count + 4); }

  // The size that the buffer can have, which is 0 if the budget is used up.
  uint32_t Take(uint64_t wanted) {
    uint64_t bytes = std::clamp<uint64_t>(wanted, abi::kMinBufferBytes, abi::kMaxBufferBytes);
    bytes = std::min(bytes, left_);
    bytes -= bytes % abi::kMinBufferBytes;
    left_ -= bytes;
    return static_cast<uint32_t>(bytes);
  }
  void GiveBack(uint32_t bytes) { left_ += bytes; }

 private:
  uint64_t Spare() const { return left_ - std::min(left_, reserve_); }

  uint64_t left_;
  const uint64_t reserve_;
};

}  // namespace planetrace
