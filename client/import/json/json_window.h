#pragma once

#include <string>

#include "client/import/input_file.h"

namespace planetrace {

inline constexpr size_t kMaxJsonRecordBytes = 32 << 20;
// Enough to see a whole key, or a whole event of the usual size.
inline constexpr size_t kJsonLookaheadBytes = 4096;

// The unread part of a JSON file, as much of it at a time as is asked for. Control characters
// become spaces, since PyTorch leaves them unescaped in names, which JSON forbids. A NUL stays,
// since it is the mark of a block that was never written.
class JsonWindow {
 public:
  explicit JsonWindow(InputFile& input) : input_(input) {}

  // At least `size` bytes, unless the file ends first. A NUL follows them, and then the padding
  // that PlainJsonParser needs. They last until the next call of this or of Widen.
  absl::string_view Ahead(size_t size = kJsonLookaheadBytes) {
    while (end_ - at_ < size && !has_all_) Refill();
    return {buffer_.data() + at_, end_ - at_};
  }
  // Twice as much as before, up to the limit of a record.
  absl::string_view Widen() { return Ahead(std::min(2 * (end_ - at_), kMaxJsonRecordBytes)); }
  void Skip(size_t size) { at_ += size; }

  bool has_all() const { return has_all_; }  // Ahead() reaches the end of the file.
  uint64_t offset() const { return buffer_offset_ + at_; }
  const absl::Status& status() const { return status_; }

 private:
  void Refill();

  InputFile& input_;
  std::string buffer_;
  size_t at_ = 0;
  size_t end_ = 0;  // Of the file's bytes in the buffer.
  uint64_t buffer_offset_ = 0;
  bool has_all_ = false;
  absl::Status status_;
};

}  // namespace planetrace
