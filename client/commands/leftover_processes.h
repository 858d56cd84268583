// The processes that a recorded command has left running, as with `python train.py &`.
#pragma once

#include <sys/types.h>

#include <set>

#include "client/commands/private_daemon.h"
#include "proto/session.pb.h"

namespace planetrace {

// Those that have inherited the private daemon's runtime folder, or hold one of its buffers. A
// process that sets its title overwrites the environment that would have given it away.
std::set<pid_t> FindLeftoverProcesses(const PrivateDaemon& daemon);

// Says that the recording ends before they do.
void NoteLeftoverProcesses(std::set<pid_t> leftovers, v1::Manifest& manifest);

}  // namespace planetrace
