// The bytes around a frame's content, which is a chunk or a summary. frame.h has the layout.
#pragma once

#include <bit>

#include "proto/xplane/frame.h"

namespace planetrace {

// That of a frame which holds a summary, and of a session which has one. All others keep
// kFormatVersion, so that earlier releases go on reading them.
inline constexpr uint32_t kSummaryFormatVersion = 2;

inline constexpr absl::string_view kFrameMagic = "PTFR";

struct FramePrefix {
  char magic[4];
  uint32_t header_size;
  uint32_t chunk_size;
  uint32_t crc;
};
static_assert(sizeof(FramePrefix) == 16 && std::endian::native == std::endian::little);

uint32_t CrcOf(const FramePrefix& prefix, absl::string_view header);

std::string FrameOf(const v1::FrameHeader& header, absl::string_view content);

inline uint64_t StartOfFrame(const FrameLocation& frame) {
  return frame.chunk_offset - frame.header.ByteSizeLong() - sizeof(FramePrefix);
}
inline uint64_t EndOfFrame(const FrameLocation& frame) {
  return frame.chunk_offset + frame.chunk_size;
}

}  // namespace planetrace
