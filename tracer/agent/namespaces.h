// The kernel lets a process enter a user or mount namespace only while it has a single thread. So
// the agent stands in front of unshare and setns, and ends its threads for the length of the call.
#pragma once

namespace planetrace::agent {

// For a caller that has looked `name` up in libc itself, past LD_PRELOAD, and found `function`.
// Returns the agent's version of it, or else `function`.
void* NamespaceWrapperOf(const char* name, void* function);

}  // namespace planetrace::agent
