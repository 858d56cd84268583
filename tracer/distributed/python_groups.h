// Reads the job's process groups from the tables of torch.distributed.distributed_c10d, which alone
// know each group's name and its members' ranks in the job in every supported release.
#pragma once

#include "tracer/python/interpreter.h"

namespace planetrace::agent {

// For python/watched_modules.cc, after a call that may have put a new group into those tables. The
// first one also wraps gloo, which is before the job's first collective.
void AfterTorchGroupIsMade(PyObject* args, PyObject* result);

}  // namespace planetrace::agent
