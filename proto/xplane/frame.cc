#include "proto/xplane/frame.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/xplane/chunk_codec.h"
#include "proto/xplane/framing.h"

namespace planetrace {
namespace {

constexpr uint32_t kMaxHeaderBytes = 4096;

// The whole frame at `offset`, if there is one.
absl::StatusOr<std::optional<FrameLocation>> FrameAt(const File& file, uint64_t offset) {
  FramePrefix prefix{};
  if (file.size() - offset < sizeof prefix) return std::nullopt;
  RETURN_IF_ERROR(file.ReadAt(offset, sizeof prefix, reinterpret_cast<char*>(&prefix)));
  FrameLocation frame{.chunk_offset = offset + sizeof prefix + prefix.header_size,
                      .chunk_size = prefix.chunk_size};
  if (absl::string_view(prefix.magic, sizeof prefix.magic) != kFrameMagic ||
      prefix.header_size > kMaxHeaderBytes || prefix.chunk_size > kMaxChunkBytes ||
      frame.chunk_offset + frame.chunk_size > file.size()) {
    return std::nullopt;
  }
  ASSIGN_OR_RETURN(const std::string header,
                   file.ReadAt(offset + sizeof prefix, prefix.header_size));
  if (CrcOf(prefix, header) != prefix.crc || !frame.header.ParseFromString(header)) {
    return std::nullopt;
  }
  return frame;
}

// The offset of the next magic at or after `offset`, or the end of the file.
absl::StatusOr<uint64_t> FindMagic(const File& file, uint64_t offset) {
  constexpr uint64_t kBlock = 1 << 16;
  for (; offset < file.size(); offset += kBlock) {
    ASSIGN_OR_RETURN(
        const std::string block,
        file.ReadAt(offset, std::min(kBlock + kFrameMagic.size(), file.size() - offset)));
    const size_t found = absl::string_view(block).find(kFrameMagic);
    if (found != absl::string_view::npos) return offset + found;
  }
  return file.size();
}

}  // namespace

uint32_t Crc32(absl::string_view data, uint32_t so_far) {
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(data.data()), data.size());
}

absl::StatusOr<std::string> EncodeFrame(const Chunk& chunk, uint32_t process_id, uint64_t events) {
  ASSIGN_OR_RETURN(const std::string encoded, EncodeChunk(chunk));
  v1::FrameHeader header;
  header.set_format_version(kFormatVersion);
  header.set_process_id(process_id);
  header.set_events(events);
  for (const Run& run : chunk.runs) {
    if (run.rows.empty()) continue;
    int64_t end_ps = run.rows[0].start_ps;
    for (const Row& row : run.rows) end_ps = std::max(end_ps, row.end_ps());
    // One nanosecond of slack on each side covers the rounding.
    const int64_t start_ns = run.line.timestamp_ns + run.rows[0].start_ps / 1000 - 1;
    const int64_t end_ns = run.line.timestamp_ns + end_ps / 1000 + 1;
    const bool is_first = header.rows() == 0;
    header.set_start_ns(is_first ? start_ns : std::min(start_ns, header.start_ns()));
    header.set_end_ns(is_first ? end_ns : std::max(end_ns, header.end_ns()));
    header.set_rows(header.rows() + run.rows.size());
  }
  return FrameOf(header, encoded);
}

absl::StatusOr<FrameIndex> IndexFrames(const File& file, uint64_t offset) {
  FrameIndex index;
  while (offset < file.size()) {
    ASSIGN_OR_RETURN(std::optional<FrameLocation> frame, FrameAt(file, offset));
    if (!frame) {
      ASSIGN_OR_RETURN(const uint64_t next, FindMagic(file, offset + 1));
      index.damaged_bytes += next - offset;
      offset = next;
      continue;
    }
    if (frame->header.format_version() > kSummaryFormatVersion) {
      return absl::UnimplementedError(
          absl::StrCat(file.path().string(), " has format version ", frame->header.format_version(),
                       " and this planetrace reads up to ", kSummaryFormatVersion, ": upgrade it"));
    }
    offset = frame->chunk_offset + frame->chunk_size;
    index.frames.push_back(*std::move(frame));
  }
  return index;
}

absl::StatusOr<Chunk> ReadChunk(const File& file, const FrameLocation& frame) {
  ASSIGN_OR_RETURN(const std::string bytes, file.ReadAt(frame.chunk_offset, frame.chunk_size));
  return DecodeChunk(bytes);
}

absl::StatusOr<Chunk> DecodeFrame(absl::string_view frame) {
  FramePrefix prefix{};
  memcpy(&prefix, frame.data(), sizeof prefix);
  return DecodeChunk(frame.substr(sizeof prefix + prefix.header_size));
}

}  // namespace planetrace
