#pragma once

#include <deque>
#include <future>
#include <string>
#include <vector>

#include "client/export/output_file.h"
#include "proto/base/file.h"
#include "proto/stream/progress.h"

namespace planetrace {

// Holds many byte strings that grow side by side, and moves them to a scratch file when together
// they outgrow memory.
class Spill {
 public:
  class Buffer {
   public:
    uint64_t size() const { return spilled_ + used_; }

   private:
    friend class Spill;
    std::string tail_;  // Only its first `used_` bytes count.
    size_t used_ = 0;
    uint64_t spilled_ = 0;
    std::string outgoing_;  // The previous tail, while another thread writes it.
    std::vector<std::pair<uint64_t, size_t>> extents_;  // Offset and size in the file.
  };

  explicit Spill(std::filesystem::path folder) : folder_(std::move(folder)) {}

  Buffer* NewBuffer() { return &buffers_.emplace_back(); }

  // Room at the buffer's end. It lasts until the next Commit or Trim, which may send all to disk.
  static char* Reserve(Buffer& buffer, size_t size) {
    if (buffer.tail_.size() - buffer.used_ < size) buffer.tail_.resize(buffer.used_ * 2 + size);
    return buffer.tail_.data() + buffer.used_;
  }
  void Commit(Buffer& buffer, size_t size) {
    Grow(buffer, size);
    Trim();
  }
  void Append(Buffer& buffer, absl::string_view data) {
    Grow(buffer, data.copy(Reserve(buffer, data.size()), data.size()));
  }
  void Trim() {
    if (size_ - spilled_ >= kMaxMemoryBytes) Flush();
  }

  // Replaces some of the bytes of one earlier Commit. `offset` counts from the buffer's start.
  void Overwrite(Buffer& buffer, uint64_t offset, absl::string_view data);

  // Once, after the last Commit.
  absl::Status MoveTo(const Buffer& buffer, OutputFile& output, Progress& progress);

  uint64_t size() const { return size_; }  // Of all buffers.
  const absl::Status& status() const { return status_; }

 private:
  static constexpr size_t kMaxMemoryBytes = 16 << 20;

  void Grow(Buffer& buffer, size_t size) {
    buffer.used_ += size;
    size_ += size;
  }
  void Flush();
  void AwaitWrite();

  std::filesystem::path folder_;
  File file_;
  std::deque<Buffer> buffers_;
  uint64_t size_ = 0;
  uint64_t spilled_ = 0;
  absl::Status status_;
  std::future<absl::Status> write_;  // Last, so that it ends before what it uses.
};

}  // namespace planetrace
