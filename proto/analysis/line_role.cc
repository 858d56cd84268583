#include "proto/analysis/line_role.h"

#include "absl/strings/match.h"
#include "proto/xplane/faults.h"
#include "proto/xplane/folding.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {

bool IsDevicePlaneName(absl::string_view plane_name) {
  return absl::StartsWith(plane_name, "/device:");
}

LineRole RoleOfLine(absl::string_view plane_name, const LineInfo& line) {
  const bool is_device = IsDevicePlaneName(plane_name);
  switch (line.kind) {
    case LineKind::kPython:
      return LineRole::kFrames;
    case LineKind::kScopes:
    case LineKind::kNvtx:
    case LineKind::kTorch:
    case LineKind::kCudaApi:
      return LineRole::kScopes;
    case LineKind::kSteps:
      return LineRole::kSteps;
    case LineKind::kPhases:
      return LineRole::kPhases;
    case LineKind::kPauses:
      return LineRole::kPauses;
    case LineKind::kRanges:
      return is_device ? LineRole::kIgnored : LineRole::kRanges;
    case LineKind::kNccl:
    case LineKind::kCollectives:
      return LineRole::kCollectives;
    case LineKind::kOverhead:
      return LineRole::kOverhead;
    case LineKind::kStream:
      return LineRole::kDevice;
    case LineKind::kImported:
      if (line.name == kCounterLine || absl::StartsWith(line.name, fault::kLine))
        return LineRole::kIgnored;
      // In an XSpace that planetrace wrote, these lines would pass for operators.
      for (const LineKind kind : {LineKind::kSamples, LineKind::kPhases, LineKind::kPauses}) {
        if (absl::EndsWith(line.display_name, SuffixOf(kind))) return LineRole::kIgnored;
      }
      if (!is_device) return LineRole::kImportedHost;
      // A device's other lines, such as "XLA Ops", are derived from its streams and would count the
      // same work twice.
      return absl::StartsWithIgnoreCase(line.name, "Stream") ? LineRole::kDevice
                                                             : LineRole::kIgnored;
    default:
      return LineRole::kIgnored;
  }
}

}  // namespace planetrace::analysis
