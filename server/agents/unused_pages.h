#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "tracer/abi/shared_memory.h"

namespace planetrace {

struct PageRange {
  uint32_t begin;  // In bytes, like `end`, which is not in the range.
  uint32_t end;
};

// The whole pages that a chunk is on and that hold only unused chunks. A page may be larger than a
// chunk, as the 64 KiB of Grace hosts are, and giving it back clears the chunk's neighbours too.
inline PageRange UnusedPagesOf(const abi::Layout& layout, const std::vector<bool>& is_unused,
                               uint32_t chunk, uint32_t page_bytes) {
  const auto down = [page_bytes](uint32_t at) { return at - at % page_bytes; };
  const auto up = [&](uint32_t at) { return down(at + page_bytes - 1); };
  const uint32_t begin = down(layout.ChunkAt(chunk));
  const uint32_t end = up(layout.ChunkAt(chunk + 1));
  uint32_t first = chunk;
  uint32_t past = chunk + 1;
  while (layout.ChunkAt(first) > begin && first > 0 && is_unused[first - 1]) --first;
  while (layout.ChunkAt(past) < end && past < layout.chunks && is_unused[past]) ++past;
  const uint32_t unused_begin = std::max(begin, up(layout.ChunkAt(first)));
  return {unused_begin, std::max(unused_begin, std::min(end, down(layout.ChunkAt(past))))};
}

}  // namespace planetrace
