// Calls that are right only in a process with a single thread. The agent stands in front of them,
// and ends its own threads for the length of the call.
//
//   unshare, setns         the kernel refuses a user or mount namespace to a process with threads
//   unshare, close_range   they can give the caller new descriptors, and the keeper would hold the
//                          old ones open for good
//   capset                 it changes one thread. glibc later repeats setuid and the like on every
//                          thread, and aborts the process if they do not all agree.
#pragma once

namespace planetrace::agent {

// For a caller that has looked `name` up in libc itself, past LD_PRELOAD, and found `function`.
// Returns the agent's version of it, or else `function`.
void* SingleThreadWrapperOf(const char* name, void* function);

}  // namespace planetrace::agent
