#include "client/export/spill.h"

#include <fcntl.h>

#include "proto/base/status.h"

namespace planetrace {

void Spill::AwaitWrite() {
  if (write_.valid()) status_.Update(write_.get());
}

void Spill::Flush() {
  AwaitWrite();
  if (status_.ok() && !file_.is_open()) {
    absl::StatusOr<File> file = File::Scratch(folder_);
    status_ = file.status();
    if (file.ok()) file_ = *std::move(file);
  }
  std::vector<absl::string_view> pieces;
  for (Buffer& buffer : buffers_) {
    const size_t size = std::exchange(buffer.used_, 0);
    buffer.tail_.swap(buffer.outgoing_);
    // A buffer that is busy keeps its memory; one that has gone quiet gives it back.
    if (size < buffer.tail_.size() / 4) std::string().swap(buffer.tail_);
    if (size == 0) continue;
    buffer.extents_.emplace_back(spilled_, size);
    buffer.spilled_ += size;
    spilled_ += size;
    pieces.emplace_back(buffer.outgoing_.data(), size);
  }
  if (!status_.ok()) return;
  write_ = std::async(std::launch::async, [this, pieces = std::move(pieces)] {
    for (const absl::string_view piece : pieces) RETURN_IF_ERROR(file_.Append(piece));
    return absl::OkStatus();
  });
}

void Spill::Overwrite(Buffer& buffer, uint64_t offset, absl::string_view data) {
  if (offset >= buffer.spilled_) {
    data.copy(buffer.tail_.data() + (offset - buffer.spilled_), data.size());
    return;
  }
  AwaitWrite();
  if (!status_.ok()) return;
  uint64_t extent_start = buffer.spilled_;
  auto extent = buffer.extents_.end();
  while (extent_start > offset) extent_start -= (--extent)->second;
  status_ = file_.WriteAt(extent->first + (offset - extent_start), data);
}

absl::Status Spill::MoveTo(const Buffer& buffer, OutputFile& output, Progress& progress) {
  AwaitWrite();
  RETURN_IF_ERROR(status_);
  constexpr size_t kBlockBytes = 1 << 20;
  std::string block(buffer.extents_.empty() ? 0 : kBlockBytes, '\0');
  for (const auto& [offset, size] : buffer.extents_) {
    for (size_t done = 0; done < size; done += kBlockBytes) {
      const size_t count = std::min(kBlockBytes, size - done);
      RETURN_IF_ERROR(file_.ReadAt(offset + done, count, block.data()));
      output.Write({block.data(), count});
      RETURN_IF_ERROR(output.status());
      progress.Advance(count);
    }
#ifdef FALLOC_FL_PUNCH_HOLE
    // Where this works, the disk need not hold everything twice.
    fallocate(file_.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(size));
#endif
  }
  output.Write({buffer.tail_.data(), buffer.used_});
  progress.Advance(buffer.used_);
  return output.status();
}

}  // namespace planetrace
