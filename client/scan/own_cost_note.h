#pragma once

#include "proto/scan/profile.h"

namespace planetrace::report {

// Adds a note for each job that the tracers slowed by 2% or more, and one for another tool's
// profile of Python calls. Each process's OwnCost must be final.
void NoteOwnCost(Profile& profile);

}  // namespace planetrace::report
