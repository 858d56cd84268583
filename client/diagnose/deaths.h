// Finds the process whose death brought each job down.
//
// When one rank dies, the rest soon follow: they lose their connection to it, or their launcher
// ends them. So the first to go is at fault. An exception's time is exact. A kill is known only to
// lie between the process's last sample and the moment that the daemon noticed, which for a large
// process is after its peers have. Each time is also widened by its host's clock bound.
//
//   rank 0              x            raised "Connection closed by peer"
//   rank 1                   [--]    SIGTERM
//   rank 2       [---------]         SIGKILL
//
// Ranks 0 and 2 may each have been first. Among those, a failure of the process's own comes before
// a kill, and that before what a death does to others. So rank 2 is named. If only the last kind is
// left, the cause lies elsewhere, and no rank is at fault.
#pragma once

#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// Puts a `died` first for each job that has one, and takes out what blames its victims.
void PutDeathsFirst(const Profile& profile, std::vector<Finding>& findings);

}  // namespace planetrace::report
