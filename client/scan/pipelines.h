// Tells a pipeline's sends and receives from those that make up a collective.
//
// NCCL runs an all-to-all as sends and receives, so a mixture of experts shows as many as a
// pipeline does. But its ranks all make the same transfers, and finish each together. A pipeline's
// outer stages make fewer than its inner ones, and it fills and drains: a later stage waits at the
// first transfer of a step, and an earlier one at the last.
#pragma once

#include "proto/scan/profile.h"

namespace planetrace::report {

// If the job spends much of its steps in sends and receives, either sets Job::is_pipeline or
// renames them, so that they are compared like any other collective.
void InterpretTransfers(Profile& profile, Job& job);

}  // namespace planetrace::report
