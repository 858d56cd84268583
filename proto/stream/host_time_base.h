#pragma once

#include "proto/session.pb.h"
#include "proto/xplane/time_base.h"

namespace planetrace {

// Puts times of a host with that clock on the timeline that begins at `origin_ns` of the common
// one.
inline TimeBase TimeBaseOf(const v1::HostClock& clock, int64_t origin_ns) {
  return TimeBase(origin_ns + clock.offset_ns(), clock.drift_ppb(), clock.reference_ns());
}

}  // namespace planetrace
