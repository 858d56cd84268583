// Says of each job which death brought it down. death_order.h says how that one is chosen. A rank
// that was ended while it waited in a hang is not at fault.
#pragma once

#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// Puts a `died` first for each job that has one, and takes out what blames its victims.
void PutDeathsFirst(const Profile& profile, std::vector<Finding>& findings,
                    std::vector<std::string>& notes);

}  // namespace planetrace::report
