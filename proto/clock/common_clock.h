#pragma once

#include <cmath>
#include <cstdint>

#include "proto/session.pb.h"

namespace planetrace {

inline int64_t DriftNs(const v1::HostClock& clock, int64_t host_ns) {
  return std::llround(clock.drift_ppb() * 1e-9 *
                      static_cast<double>(host_ns - clock.reference_ns()));
}

inline int64_t ToCommonNs(const v1::HostClock& clock, int64_t host_ns) {
  return host_ns - clock.offset_ns() - DriftNs(clock, host_ns);
}

inline int64_t ToHostNs(const v1::HostClock& clock, int64_t common_ns) {
  const int64_t undrifted = common_ns + clock.offset_ns();
  return undrifted + DriftNs(clock, undrifted + DriftNs(clock, undrifted));
}

}  // namespace planetrace
