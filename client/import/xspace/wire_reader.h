#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "absl/strings/string_view.h"
#include "proto/base/file.h"

namespace planetrace {

// Walks the fields of a protobuf message that lies in a file and may be larger than memory.
class WireReader {
 public:
  struct Extent {
    uint64_t begin = 0;
    uint64_t end = 0;
  };
  struct Field {
    int number = 0;
    bool is_sized = false;  // A string or a message.
    uint64_t value = 0;     // Of a varint.
    uint64_t offset = 0;    // Of its tag.
    Extent content;
  };
  enum class State { kGood, kCut, kMalformed, kUnreadable };

  WireReader(const File& file, Extent message, size_t buffer_bytes = 1 << 16)
      : file_(&file), at_(message.begin), end_(message.end), buffer_bytes_(buffer_bytes) {}

  // False at the end, and from the first fault on. A field that runs past the end is still set.
  bool Next(Field& field);
  // Lasts until the next call.
  absl::string_view Read(Extent extent);
  void Seek(uint64_t offset) { at_ = offset; }

  State state() const { return state_; }
  uint64_t offset() const { return at_; }

 private:
  bool Fail(State state) {
    state_ = state;
    return false;
  }

  const File* file_;
  uint64_t at_;
  uint64_t end_;
  size_t buffer_bytes_;
  std::string buffer_;
  uint64_t buffer_offset_ = 0;
  State state_ = State::kGood;
};

// Like ParseFromArray, but a string that is not UTF-8, for which protobuf refuses the whole
// message, is made valid. Profilers copy names from the job as they are, or cut them within a
// character.
bool ParseRepairingText(absl::string_view bytes, google::protobuf::Message& message);

}  // namespace planetrace
