// The rules for merging ("folding") the host planes of many processes into a single plane.
#pragma once

#include <cstdint>

#include "proto/xplane/chunk.h"

namespace planetrace {

// The lines of a thread that nest in each other, so that a viewer can draw them as one.
bool SharesThreadLine(LineKind kind);
// " (Python)", to tell apart the lines of one thread that are drawn apart.
absl::string_view SuffixOf(LineKind kind);

// Ids that no other process has. `ordinal` counts the processes, and the first keeps its ids.
constexpr uint64_t FoldCorrelationId(uint64_t id, uint64_t ordinal) { return id + (ordinal << 32); }
constexpr uint64_t FoldFlowId(uint64_t id, uint64_t ordinal) {
  constexpr uint64_t kOddScatter = 0x9e3779b97f4a7c15;
  return id ^ (ordinal * kOddScatter >> 1);
}

}  // namespace planetrace
