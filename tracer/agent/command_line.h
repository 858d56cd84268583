// The process's command line, which it may replace with a title at any time. For the control
// thread.
#pragma once

#include "tracer/abi/messages.h"
#include "tracer/agent/connection.h"

namespace planetrace::agent {

// Call it before the job can have set a title, which may quote its arguments.
void RememberFirstCommandLine();

void AddProgram(abi::Message& message);

// Sends `hello` with the start of the command line, and then the rest.
void SendWithCommandLine(abi::Message& hello, const Connection& connection);
// Whether its start differs from what was last sent. Unless `is_urgent`, it looks at most twice a
// second.
bool CommandLineHasChanged(bool is_urgent);

}  // namespace planetrace::agent
