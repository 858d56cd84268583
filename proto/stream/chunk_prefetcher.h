#pragma once

#include <deque>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "proto/xplane/frame.h"

namespace planetrace {

// Roughly the memory that a chunk holds.
size_t BytesOf(const Chunk& chunk);

// Reads and decodes chunks on a thread of its own, a bounded way ahead of their use.
class ChunkPrefetcher {
 public:
  // `file` and `frames` must outlive it.
  ChunkPrefetcher(const File& file, std::vector<const FrameLocation*> frames);
  ~ChunkPrefetcher();

  // Once for each frame, in their order.
  absl::StatusOr<Chunk> Take();

 private:
  void Run(const File& file, const std::vector<const FrameLocation*>& frames);
  bool HasRoom() const;
  bool HasChunk() const { return !ready_.empty(); }

  absl::Mutex mutex_;
  std::deque<std::pair<absl::StatusOr<Chunk>, size_t>> ready_;  // With their bytes.
  size_t ready_bytes_ = 0;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace planetrace
