#include "proto/xplane/folding.h"

namespace planetrace {

bool SharesThreadLine(LineKind kind) {
  return kind == LineKind::kScopes || kind == LineKind::kNvtx || kind == LineKind::kCudaApi ||
         kind == LineKind::kTorch || kind == LineKind::kSteps;
}

absl::string_view SuffixOf(LineKind kind) {
  switch (kind) {
    case LineKind::kPython:
      return " (Python)";
    case LineKind::kOverhead:
      return " (CUPTI overhead)";
    case LineKind::kRanges:
      return " (ranges)";
    case LineKind::kNccl:
      return " (NCCL)";
    case LineKind::kWaits:
      return " (waits)";
    case LineKind::kMemory:
      return " (memory)";
    case LineKind::kSamples:
      return " (samples)";
    case LineKind::kPhases:
      return " (phases)";
    case LineKind::kPauses:
      return " (pauses)";
    case LineKind::kCollectives:
      return " (collectives)";
    default:
      return "";
  }
}

}  // namespace planetrace
