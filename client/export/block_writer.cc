#include "client/export/block_writer.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>

#include "proto/base/cores.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr size_t kOutputBlockBytes = 1 << 20;
constexpr int kMaxCompressingThreads = 16;
// RFC 1952: deflate, with no name or time, by the fastest method, on Unix.
constexpr absl::string_view kGzipHeader("\x1f\x8b\x08\0\0\0\0\0\x04\x03", 10);

size_t BlockCount(bool compresses) {
  if (!compresses) return 3;
  return 2 + std::min(UsableCores(), kMaxCompressingThreads);
}

// Empty if zlib has no memory.
std::string Deflated(absl::string_view data, bool is_last) {
  constexpr int kRawWindowBits = -15;  // Negative for no header and no checksum.
  constexpr int kMemoryLevel = 8;
  constexpr size_t kFlushMarkerBytes = 16;
  z_stream stream{};
  if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kRawWindowBits, kMemoryLevel,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    return "";
  }
  std::string deflated(deflateBound(&stream, data.size()) + kFlushMarkerBytes, '\0');
  stream.next_in = reinterpret_cast<const Bytef*>(data.data());
  stream.avail_in = static_cast<uInt>(data.size());
  stream.next_out = reinterpret_cast<Bytef*>(deflated.data());
  stream.avail_out = static_cast<uInt>(deflated.size());
  deflate(&stream, is_last ? Z_FINISH : Z_SYNC_FLUSH);
  deflated.resize(stream.total_out);
  deflateEnd(&stream);
  return deflated;
}

void AppendLittleEndian(uint32_t value, std::string& bytes) {
  for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(value >> shift);
}

}  // namespace

BlockWriter::BlockWriter(UniqueFd fd, std::string label, bool compresses)
    : fd_(std::move(fd)),
      label_(std::move(label)),
      compresses_(compresses),
      blocks_(BlockCount(compresses)) {}

void BlockWriter::Write(absl::string_view data) {
  while (!data.empty()) {
    Reserve(1);
    const size_t count = data.copy(at_, end_ - at_);
    at_ += count;
    data.remove_prefix(count);
  }
}

void BlockWriter::StartBlock(size_t min_size) {
  if (at_ != start_) {
    const absl::string_view data(start_, at_ - start_);
    sent_bytes_ += data.size();
    last_written_ = blocks_[current_].written = std::async(
        std::launch::async, &BlockWriter::WriteBlock, this, data, /*is_last=*/false, last_written_);
    current_ = (current_ + 1) % blocks_.size();
  }
  Block& block = blocks_[current_];
  if (block.written.valid()) status_.Update(block.written.get());
  const size_t capacity = std::max(min_size, kOutputBlockBytes);
  if (block.capacity != capacity) block.bytes = std::make_unique_for_overwrite<char[]>(capacity);
  block.capacity = capacity;
  start_ = at_ = block.bytes.get();
  end_ = start_ + capacity;
}

absl::Status BlockWriter::Close() {
  status_.Update(WriteBlock({start_, static_cast<size_t>(at_ - start_)}, /*is_last=*/true,
                            std::move(last_written_)));
  if (close(fd_.Release()) != 0) status_.Update(ErrnoError("cannot write " + label_));
  return status_;
}

absl::Status BlockWriter::WriteBlock(absl::string_view data, bool is_last, Written previous) {
  // Taken over, or each block's result would keep alive those of all before it.
  const Written turn = std::move(previous);
  const auto await_turn = [&] { return turn.valid() ? turn.get() : absl::OkStatus(); };
  if (!compresses_) {
    RETURN_IF_ERROR(await_turn());
    return WriteAll(data);
  }
  std::string deflated = Deflated(data, is_last);
  const uLong checksum = crc32_z(0, reinterpret_cast<const Bytef*>(data.data()), data.size());
  RETURN_IF_ERROR(await_turn());
  if (deflated.empty()) return ErrnoError("cannot compress " + label_, ENOMEM);
  checksum_ = crc32_combine(checksum_, checksum, static_cast<z_off_t>(data.size()));
  if (!turn.valid()) RETURN_IF_ERROR(WriteAll(kGzipHeader));
  if (is_last) {
    AppendLittleEndian(checksum_, deflated);
    AppendLittleEndian(static_cast<uint32_t>(size()), deflated);
  }
  return WriteAll(deflated);
}

absl::Status BlockWriter::WriteAll(absl::string_view data) const {
  while (!data.empty()) {
    const ssize_t written = write(fd_.get(), data.data(), data.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return ErrnoError("cannot write " + label_);
    data.remove_prefix(written);
  }
  return absl::OkStatus();
}

}  // namespace planetrace
