// Measures the time in which GPUs do no work for a reason that tuning would not mend.
#pragma once

#include <span>

#include "proto/scan/profile.h"

namespace planetrace::report {

// Both are on the average GPU, as in SplitWorkingGpuTime.
struct GpuStandstill {
  double stuck_ns = 0;        // In a last step that goes on far too long, as in a hang or a death.
  double unrequested_ns = 0;  // A process without steps waits for requests.
};

GpuStandstill MeasureGpuStandstill(const Profile& profile,
                                   std::span<const ProcessProfile> processes);

}  // namespace planetrace::report
