// Mends two faults in the Python frames that PyTorch records with with_stack=True.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/base/recent_map.h"
#include "proto/stream/event_stream.h"

namespace planetrace {

// Frames are given in the order of their starts.
class TorchFrames {
 public:
  // PyTorch knows the id only of a thread that ran an operator, and files the frames of all others
  // under the tid 0. This gives each such thread a number from 0 on, by following the parent ids.
  size_t IdleThreadOf(const Event& frame);

  // PyTorch can miss the return of a built-in, and then ends it with the trace, at `last_end_ps`.
  // Such a frame cannot have outlived its caller, so this returns its caller's end for it.
  int64_t EndOf(const Event& frame, int64_t line, int64_t last_end_ps);

 private:
  RecentMap<size_t> thread_of_frame_{1 << 16};
  std::vector<int64_t> idle_thread_ends_ps_;
  absl::flat_hash_map<int64_t, std::vector<int64_t>> open_ends_ps_;  // By line.
};

}  // namespace planetrace
