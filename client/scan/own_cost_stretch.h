#pragma once

#include "proto/scan/profile.h"

namespace planetrace::report {

// Completes a scan, once its jobs are known and their collectives matched. It turns each process's
// CPU time into the stretch of its steps, with what its workers and other threads cost it, and adds
// the note that says how much that is. OwnCost::loading_ps is then our part of the training time's
// TimeUse::loader_ps, so it also covers the steps that the window cuts.
void SettleOwnCost(Profile& profile);

}  // namespace planetrace::report
