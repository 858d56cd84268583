// The process's command line, which it may replace with a title at any time. For the control
// thread.
#pragma once

#include "tracer/abi/messages.h"
#include "tracer/agent/connection.h"

namespace planetrace::agent {

void AddProgram(abi::Message& message);

// Sends `hello` with the start of the command line, and then the rest.
void SendWithCommandLine(abi::Message& hello, const Connection& connection);
// Whether its start differs from what was last sent. It looks at most twice a second.
bool CommandLineHasChanged();

}  // namespace planetrace::agent
