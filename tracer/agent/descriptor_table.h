// Gives a thread of the agent a table of file descriptors that is not the job's.
//
// No descriptor is safe in a table that the job shares. The job may close any number at any time
// and get it back for a file of its own, and our next read, write or close would then hit that
// file. In a table of our own that cannot happen. The job also keeps all its numbers and all of its
// `ulimit -n`, and its children inherit nothing of ours.
#pragma once

#include <pthread.h>

namespace planetrace::agent {

// close_range(2), from Linux 5.9. It has this number on every architecture.
inline constexpr long kCloseRangeCall = 436;
inline constexpr int kCloseRangeUnshare = 1 << 1;

// Like StartThread (threads.h), but the thread's table is empty. When this returns, that table
// holds none of the job's files open. Threads that the new one starts would share its table.
bool StartThreadWithOwnDescriptors(void (*run)(void*), void* argument,
                                   pthread_t* joinable = nullptr);

}  // namespace planetrace::agent
