#include "proto/stream/chunk_prefetcher.h"

namespace planetrace {

size_t BytesOf(const Chunk& chunk) {
  size_t bytes =
      sizeof chunk + chunk.RowCount() * sizeof(Row) + chunk.values.size() * sizeof(uint64_t);
  for (const std::string& text : chunk.strings) bytes += sizeof(std::string) + text.size();
  for (const EventType& type : chunk.types) bytes += sizeof type + type.name.size();
  for (const std::string& text : chunk.stacks.texts) bytes += sizeof(std::string) + text.size();
  // Readers keep about as much again for each stack.
  return bytes + chunk.stacks.frames.size() * sizeof(StackTable::Frame) +
         2 * chunk.stacks.nodes.size() * sizeof(StackTable::Node);
}

ChunkPrefetcher::ChunkPrefetcher(const File& file, std::vector<const FrameLocation*> frames)
    : thread_([this, &file, frames = std::move(frames)] { Run(file, frames); }) {}

ChunkPrefetcher::~ChunkPrefetcher() {
  {
    const absl::MutexLock lock(&mutex_);
    is_stopping_ = true;
  }
  thread_.join();
}

absl::StatusOr<Chunk> ChunkPrefetcher::Take() {
  const absl::MutexLock lock(&mutex_, absl::Condition(this, &ChunkPrefetcher::HasChunk));
  auto [chunk, bytes] = std::move(ready_.front());
  ready_.pop_front();
  ready_bytes_ -= bytes;
  return std::move(chunk);
}

// Ranks in lockstep all need their next chunks at once.
bool ChunkPrefetcher::HasRoom() const {
  constexpr size_t kMaxReadyBytes = 48 << 20;
  return is_stopping_ || ready_bytes_ < kMaxReadyBytes;
}

void ChunkPrefetcher::Run(const File& file, const std::vector<const FrameLocation*>& frames) {
  for (const FrameLocation* frame : frames) {
    absl::StatusOr<Chunk> chunk = ReadChunk(file, *frame);
    const size_t bytes = chunk.ok() ? BytesOf(*chunk) : 0;
    const absl::MutexLock lock(&mutex_, absl::Condition(this, &ChunkPrefetcher::HasRoom));
    if (is_stopping_) return;
    ready_.emplace_back(std::move(chunk), bytes);
    ready_bytes_ += bytes;
  }
}

}  // namespace planetrace
