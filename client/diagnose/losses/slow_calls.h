#pragma once

#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// For a job with no steps, such as a server: the calls that take far longer than most of their
// kind.
std::vector<Finding> FindingsOnSlowCalls(const Profile& profile, const Job& job);

// Whether the job has no steps, and has Python samples, timed calls or scopes to go by.
bool CanShowSlowCalls(const Profile& profile, const Job& job);

}  // namespace planetrace::report
