#pragma once

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "proto/base/file.h"

namespace planetrace {

// Writes bytes to a descriptor a block at a time. Other threads compress and write the full blocks
// while the caller fills the next.
//
// Each block is deflated on its own, so that several cores can share the work. It ends on a whole
// byte, which makes the blocks in a row one ordinary gzip stream.
class BlockWriter {
 public:
  // `label` names the file in errors.
  BlockWriter(UniqueFd fd, std::string label, bool compresses);

  // Room for `size` bytes. It lasts until Advance, which says where the part that was used ends.
  char* Reserve(size_t size) {
    if (static_cast<size_t>(end_ - at_) < size) StartBlock(size);
    return at_;
  }
  void Advance(char* end) { at_ = end; }
  void Write(absl::string_view data);

  absl::Status Close();

  // A failure shows here a few blocks late, and in Close at the latest.
  const absl::Status& status() const { return status_; }
  uint64_t size() const { return sent_bytes_ + (at_ - start_); }  // Before compression.

 private:
  using Written = std::shared_future<absl::Status>;
  struct Block {
    std::unique_ptr<char[]> bytes;
    size_t capacity = 0;
    Written written;  // Last, so that its thread ends before the bytes go.
  };

  void StartBlock(size_t min_size);
  // `previous` is the block before this one, if any. Waiting for it keeps the blocks in order.
  absl::Status WriteBlock(absl::string_view data, bool is_last, Written previous);
  absl::Status WriteAll(absl::string_view data) const;

  UniqueFd fd_;
  const std::string label_;
  const bool compresses_;
  absl::Status status_;
  uint64_t sent_bytes_ = 0;
  char* start_ = nullptr;  // These three are of the block that is being filled.
  char* at_ = nullptr;
  char* end_ = nullptr;
  uint32_t checksum_ = 0;  // It belongs to the thread whose turn it is to write.
  size_t current_ = 0;
  std::vector<Block> blocks_;  // A ring. After all that its threads use, so that they end first.
  Written last_written_;
};

}  // namespace planetrace
