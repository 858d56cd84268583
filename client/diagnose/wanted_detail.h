#pragma once

#include <span>
#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// The processes of which the profile has only summaries, and whose events would settle `findings`,
// the most needed first: those at fault, the peers that they were compared with, and a few of each
// job, so that views and findings on the whole job have something to show.
std::vector<int> WantedDetail(const Profile& profile, std::span<const Finding> findings);

}  // namespace planetrace::report
