// Finds GPUs that spend much of their time on something other than computing.
#pragma once

#include <span>
#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// gpu_idle, exposed_communication and exposed_copies. The `speedup` of each is a bound: it takes
// all of that time to be gone, and the rest to stay as it is. `processes` are those of one job.
std::vector<Finding> FindGpuLosses(const Profile& profile,
                                   std::span<const ProcessProfile> processes);

}  // namespace planetrace::report
