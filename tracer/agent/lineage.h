// Which processes this one descends from. The daemon needs that to tell a rank from its launcher
// and its workers, and may be in a container that cannot see them. For the control thread.
#pragma once

#include "tracer/abi/messages.h"

namespace planetrace::agent {

// Call it early, since a process forgets its parent when that ends.
void ReadLineage();
void AddLineage(abi::Message& message);

void ResetLineageAfterFork();

}  // namespace planetrace::agent
