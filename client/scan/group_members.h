#pragma once

#include "proto/scan/profile.h"

namespace planetrace::report {

// Gives the groups and collectives of a job their members where a process could not say them, as
// for NCCL without PyTorch. They come from another process that could, or else from each process's
// own rank in the communicator, if the capture has all of them.
void CompleteGroupMembers(Profile& profile, const Job& job);

}  // namespace planetrace::report
