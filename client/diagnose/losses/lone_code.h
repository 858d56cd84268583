// Finds code that one rank runs and its peers do not. Where only that rank leaks, it is the first
// place to look, however little time it takes.
#pragma once

#include <optional>
#include <vector>

#include "client/diagnose/causes.h"

namespace planetrace::report {

// A function of the job's own. There is none if several are about as likely, or if samples could
// have missed it in the peers by chance.
std::optional<Cause> FindLoneCode(const Profile& profile, const ProcessProfile& process,
                                  const std::vector<int>& peers);

}  // namespace planetrace::report
