// The agent's end of tracer/abi/exit_page.h.
#pragma once

#include "tracer/abi/exit_page.h"

namespace planetrace::agent {

// For the control thread. The page replaces that of an earlier daemon, and inherits its exception.
void MapExitPage(int fd);

// Null until a daemon has sent one, and in a forked child until it has its own.
abi::ExitPage* OwnExitPage();

// These are safe in a signal handler.
void AnnounceExitCode(int status);
void AnnounceLivingOn(bool lives_on);

void ResetExitPageAfterFork();

}  // namespace planetrace::agent
