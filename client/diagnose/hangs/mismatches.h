// Finds collectives that their members have called in different ways.
#pragma once

#include <vector>

#include "client/diagnose/hangs/counts.h"
#include "client/diagnose/hangs/wait_graph.h"

namespace planetrace::report::hang {

// Each result has a meeting for every way in which one collective was called, the commonest first.
// No member is in two results: what goes wrong after a mismatch follows from it.
std::vector<std::vector<Meeting>> FindMismatches(const Profile& profile, const Standing& standing,
                                                 Counts& counts);

}  // namespace planetrace::report::hang
