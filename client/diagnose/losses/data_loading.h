// Finds a job that waits for its batches, and says why they come late.
//
// It goes by the median of the ranks that load any. A rank that waits while most do not is a
// straggler instead.
#pragma once

#include <optional>

#include "client/diagnose/findings.h"

namespace planetrace::report {

bool CanShowLoading(const ProcessProfile& process);

std::optional<Finding> FindSlowLoading(const Profile& profile, const Job& job);

}  // namespace planetrace::report
