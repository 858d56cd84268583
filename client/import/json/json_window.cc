#include "client/import/json/json_window.h"

#include <cstring>

#include "client/import/json/plain_json.h"

namespace planetrace {

void JsonWindow::Refill() {
  constexpr size_t kBlockBytes = 1 << 16;
  if (at_ > 0) memmove(buffer_.data(), buffer_.data() + at_, end_ - at_);
  end_ -= at_;
  buffer_offset_ += std::exchange(at_, 0);
  buffer_.resize(std::max(buffer_.size(), end_ + kBlockBytes + 1 + PlainJsonParser::kPaddingBytes));
  char* const block = buffer_.data() + end_;
  const absl::StatusOr<size_t> read = input_.Read(block, kBlockBytes);
  const size_t count = read.value_or(0);
  status_ = read.status();
  has_all_ = count == 0;
  // At -O2, g++ vectorizes only a loop of a fixed length.
  constexpr size_t kStrideBytes = 64;
  for (char* stride = block; stride < block + count; stride += kStrideBytes) {
    for (size_t i = 0; i < kStrideBytes; ++i) {
      stride[i] = static_cast<unsigned char>(stride[i] - 1) < ' ' ? ' ' : stride[i];
    }
  }
  end_ += count;
  buffer_[end_] = '\0';
}

}  // namespace planetrace
