// Puts hangs into words.
#pragma once

#include <vector>

#include "client/diagnose/findings.h"
#include "client/diagnose/hangs/hang_verdict.h"

namespace planetrace::report::hang {

std::vector<Finding> DescribeHangs(const Profile& profile, const Job& job, const WaitGraph& graph,
                                   const std::vector<Hang>& hangs);

}  // namespace planetrace::report::hang
