// Finds memory that grows steadily (see steady_growth.h), on the host and on GPUs.
//
// A leak costs no step time, so its `cost` goes by how soon it will end the job.
#pragma once

#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

bool CanShowMemoryGrowth(const ProcessProfile& process);

// At most one for the hosts' memory, and one for the GPUs'.
std::vector<Finding> FindMemoryGrowth(const Profile& profile, const Job& job);

// Such a finding is about no job, though it comes with those of the host's first process.
bool IsAboutSharedCard(const Finding& finding);

}  // namespace planetrace::report
