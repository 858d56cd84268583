// The processes that a recorded command has left running, as with `python train.py &`.
#pragma once

#include <sys/types.h>

#include <set>
#include <string>

#include "proto/session.pb.h"

namespace planetrace {

// Those that have inherited the runtime folder of the command's private daemon.
std::set<pid_t> FindLeftoverProcesses(const std::string& runtime_dir);

// Says that the recording ends before they do. It also finds any process of the manifest that still
// runs, since one that sets its title overwrites the environment that would have given it away.
void NoteLeftoverProcesses(std::set<pid_t> leftovers, v1::Manifest& manifest);

}  // namespace planetrace
