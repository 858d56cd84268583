// How a Python program and its forks become capturable, with no file or variable that the job
// could have its own of, and nothing on the path of its calls.
//
// Every interpreter imports the built-in `posix` before it runs any of the job's code. The agent
// stands in front of that module's initialisation, and of four of its functions:
//
//   fork, forkpty      the child starts an agent; subprocess's children, which only exec, do not
//   putenv, unsetenv   a worker that sets RANK itself gets its rank
//
// fatal_exception.h adds those that end or replace the process.
#pragma once

namespace planetrace::agent {

// Returns whether the agent will be started when the interpreter is.
bool WrapPosixModule();

}  // namespace planetrace::agent
