// A host's stream is a sequence of frames. Numbers are little-endian.
//
//   "PTFR" | u32 header size | u32 chunk size | u32 CRC-32 of the sizes and the header
//   v1::FrameHeader | the encoded chunk, which carries zstd's own checksum
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/base/file.h"
#include "proto/chunk.pb.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

uint32_t Crc32(absl::string_view data, uint32_t so_far = 0);

// `events` is the number of rows that count as delivered events of that process.
absl::StatusOr<std::string> EncodeFrame(const Chunk& chunk, uint32_t process_id, uint64_t events);

struct FrameLocation {
  v1::FrameHeader header;
  uint64_t chunk_offset = 0;
  uint32_t chunk_size = 0;
};

struct FrameIndex {
  std::vector<FrameLocation> frames;
  uint64_t damaged_bytes = 0;  // Skipped on the way to the next good frame, or to the end.
};

// Reads the headers alone, from `offset` on. Fails only if the file cannot be read or has a newer
// format.
absl::StatusOr<FrameIndex> IndexFrames(const File& file, uint64_t offset = 0);

absl::StatusOr<Chunk> ReadChunk(const File& file, const FrameLocation& frame);
// For what EncodeFrame has made in this process.
absl::StatusOr<Chunk> DecodeFrame(absl::string_view frame);

}  // namespace planetrace
