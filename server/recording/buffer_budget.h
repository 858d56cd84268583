#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/synchronization/mutex.h"
#include "tracer/abi/shared_memory.h"

namespace planetrace {

// Shares the daemon's --buffer-budget among the processes that are being recorded. Any thread may
// use it. Each Take returns the size that the buffer can have, which is 0 if the budget is used up.
//
// Nobody knows how many processes will start in mid-capture: each epoch may bring a hundred loader
// workers. So a quarter of the budget is kept for buffers of the least size.
class BufferBudget {
 public:
  explicit BufferBudget(uint64_t bytes) : left_(bytes), reserve_(bytes / 4) {}

  // The share of each of `count` processes that are there when a capture begins. One share is kept
  // back.
  uint64_t FirstShare(uint64_t count) const {
    const absl::MutexLock lock(&mutex_);
    return Spare() / (count + 1);
  }
  // Another capture may have taken memory since the share was worked out.
  uint32_t TakeShare(uint64_t share) {
    const absl::MutexLock lock(&mutex_);
    return TakeLocked(std::min(share, Spare()));
  }
  // A process that starts later gets less, since more may follow.
  uint64_t LateShare() const {
    const absl::MutexLock lock(&mutex_);
    return Spare() / (buffers_ + 4);
  }
  // For the history, which writes little and must leave room for captures.
  uint64_t StandingShare() const { return std::min<uint64_t>(LateShare(), 1 << 20); }
  // The size that the user asked for. It may use most of the reserve, but not all, or one user
  // could leave nothing for the others.
  uint32_t Take(uint64_t bytes) {
    const absl::MutexLock lock(&mutex_);
    return TakeLocked(std::min(bytes, left_ - std::min(left_, reserve_ / 4)));
  }

  // Trades a buffer's `bytes` for `wanted`, or as near to that as there is. It never fails.
  uint32_t Resize(uint32_t bytes, uint64_t wanted) {
    const absl::MutexLock lock(&mutex_);
    left_ += bytes;
    --buffers_;
    return TakeLocked(
        std::min(wanted, std::max<uint64_t>(bytes, left_ - std::min(left_, reserve_ / 4))));
  }

  void GiveBack(uint32_t bytes) {
    const absl::MutexLock lock(&mutex_);
    left_ += bytes;
    --buffers_;
  }

 private:
  uint64_t Spare() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return left_ - std::min(left_, reserve_);
  }
  uint32_t TakeLocked(uint64_t wanted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    uint64_t bytes = std::clamp<uint64_t>(wanted, abi::kMinBufferBytes, abi::kMaxBufferBytes);
    bytes = std::min(bytes, left_);
    bytes -= bytes % abi::kMinBufferBytes;
    left_ -= bytes;
    if (bytes != 0) ++buffers_;
    return static_cast<uint32_t>(bytes);
  }

  mutable absl::Mutex mutex_;
  uint64_t left_ ABSL_GUARDED_BY(mutex_);
  uint64_t buffers_ ABSL_GUARDED_BY(mutex_) = 0;
  const uint64_t reserve_;
};

}  // namespace planetrace
