// Converts between a host's clock and the common clock of its session.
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
  // The drift depends on the host's time, which is the unknown. Two rounds of iteration suffice.
  const int64_t undrifted = common_ns + clock.offset_ns();
  return undrifted + DriftNs(clock, undrifted + DriftNs(clock, undrifted));
}

}  // namespace planetrace
