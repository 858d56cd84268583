#pragma once

#include "proto/xplane.pb.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// Fills in `stat`'s value. If the value is a reference, it is made to point at `ref_id`.
void SetStatValue(const StatValue& value, int64_t ref_id, tensorflow::profiler::XStat& stat);

}  // namespace planetrace
