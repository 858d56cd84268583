// Says what kind of thing ended a process, and what to try.
#pragma once

#include "client/diagnose/findings.h"

namespace planetrace::report {

// Sets the finding's `cause` and `advice`, for the first process of its job to go. With
// `lost_peer`, it failed in a wait for another.
void ExplainDeath(const Profile& profile, const ProcessProfile& process, bool lost_peer,
                  Finding& finding);

}  // namespace planetrace::report
