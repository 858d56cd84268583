#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "proto/xplane/chunk.h"
#include "server/convert/timeline.h"

namespace planetrace {

// A chunk as the history keeps it. Its times are on the daemon's clock.
struct KeptFrame {
  // `frame` is `chunk` encoded.
  static KeptFrame Of(const Chunk& chunk, const std::string& frame, uint64_t events);

  Span extent;
  uint64_t events = 0;
  uint64_t samples = 0;
  std::shared_ptr<const std::string> bytes;  // Shared, so that a capture takes it without a copy.
};

// The frames of all processes, within one limit on their size. Any thread may use it.
//
// When the limit is reached, and no frame is expendable, the process that takes the most room loses
// its oldest. So one process that writes a lot shortens its own past, and not the others'.
class FrameRing {
 public:
  explicit FrameRing(uint64_t max_bytes) : max_bytes_(max_bytes) {}

  void Add(uint32_t process_id, KeptFrame frame);
  // Frames that overlap one of `spared` stay.
  void ForgetBefore(uint32_t process_id, int64_t time_ns, std::span<const Window> spared = {});
  // Frames that end before this time are the first to make room.
  void SetExpendableBefore(int64_t time_ns);
  void Forget(uint32_t process_id);

  std::vector<KeptFrame> FramesIn(uint32_t process_id, Window window) const;
  // Events up to this time may have been pushed out for lack of room. 0 if none were.
  int64_t CrowdedOutUntilNs(uint32_t process_id) const;
  uint64_t bytes() const;

 private:
  struct Frames {
    std::deque<KeptFrame> frames;  // In the order in which they came.
    uint64_t bytes = 0;
    int64_t crowded_out_until_ns = 0;
  };

  static uint64_t CostOf(const KeptFrame& frame);
  Frames& NextToShrink() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Discount(Frames& of_process, const KeptFrame& frame) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t max_bytes_;
  mutable absl::Mutex mutex_;
  int64_t expendable_before_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint32_t, Frames> processes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
