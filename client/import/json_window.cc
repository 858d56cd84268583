#include "client/import/json_window.h"

namespace planetrace {

void JsonWindow::Refill() {
  constexpr size_t kBlockBytes = 1 << 16;
  buffer_.erase(0, at_);
  buffer_offset_ += std::exchange(at_, 0);
  const size_t kept = buffer_.size();
  buffer_.resize(kept + kBlockBytes);
  char* const block = buffer_.data() + kept;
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
  buffer_.resize(kept + count);
}

}  // namespace planetrace
