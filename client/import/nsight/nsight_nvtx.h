#pragma once

#include "client/import/nsight/nsight_trace.h"

namespace planetrace {

// Stages an export's NVTX ranges and marks, and the steps that they show. A range that never ended
// lasts until the last event, so this comes after the other tables.
absl::Status StageNsightNvtx(NsightTrace& trace);

}  // namespace planetrace
