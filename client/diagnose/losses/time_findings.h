// Finds what a job loses with no need to compare its ranks, so also in a job of one process.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// Each has its `cost`, and the costliest comes first. The `speedup` of data_loading and
// recompilation follows from that, and the replay refines it where the job can be replayed.
std::vector<Finding> FindingsOnTime(const Profile& profile, const Job& job);

// Adds a line for each of those checks to one of the lists.
void ListTimeChecks(const Profile& profile, std::vector<std::string>& checked,
                    std::vector<std::string>& not_checked);

}  // namespace planetrace::report
