// Finds the time that a job loses as a whole, with no rank to blame.
#pragma once

#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// Each has its `cost`. The replay gives them their `speedup`.
std::vector<Finding> FindingsOnTime(const Profile& profile, const Job& job);

}  // namespace planetrace::report
