#pragma once

#include <cstdint>
#include <vector>

#include "proto/xplane/chunk.h"

namespace planetrace {

// One word for each of a chunk's types, strings and shapes, in which a reader caches what it has
// worked out about that entry. It then looks at a name once for each chunk, and not once for each
// event. A word is 0 until the reader fills it.
struct ChunkMemos {
  std::vector<uint64_t> type_memo;
  std::vector<uint64_t> string_memo;
  std::vector<uint64_t> shape_memo;

  void ResetMemos(const Chunk& chunk) {
    type_memo.assign(chunk.types.size(), 0);
    string_memo.assign(chunk.strings.size(), 0);
    shape_memo.assign(chunk.shapes.size(), 0);
  }
};

}  // namespace planetrace
