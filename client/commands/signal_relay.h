// Passes the signals that `record` gets on to its command, except those that the command got too.
//
// A terminal, `kill %1` or a scheduler signals the whole process group, and `kill PID` signals
// `record` alone. The receiver cannot tell which it was, and many jobs take a second SIGTERM as an
// order to skip their checkpoint. So a witness, an idle child in the same group, is asked whether
// it got the signal as well.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace planetrace {

// Call it while this process has a single thread. The witness ends with this process.
absl::Status StartSignalRelay(const std::vector<std::string>& command);

// 0 while there is no command to pass signals to.
void RelaySignalsTo(pid_t pid);
// The last signal that came while there was none, or 0. It is forgotten then.
int TakeUnrelayedSignal();

}  // namespace planetrace
