// The names that `threading` gives threads. The kernel does not know them before Python 3.14.
// Both functions need the GIL.
#pragma once

namespace planetrace::agent {

// From now on, each thread's name is noted as it starts, so that it is known after the thread ends.
void WatchThreadStarts();

// Writes the names that the running threads have now.
void WritePythonThreadNames();

}  // namespace planetrace::agent
