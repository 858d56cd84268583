// How a process ended, in words.
#pragma once

#include <string>

#include "proto/session.pb.h"

namespace planetrace {

// For a process that has ended: whether that was by a signal, an exception or a code other than 0.
bool HasFailed(const v1::Process& process);
// What follows the process's name in a sentence, like "was killed by SIGKILL".
std::string ExitText(const v1::Process& process);

}  // namespace planetrace
