// Why a process's running threads have no native frames, and the cure.
#pragma once

#include "tracer/stacks/process_memory.h"

namespace planetrace::stacks {

// Null if the calling thread may try perf_event_open on that process.
const char* WhyPerfMustNotBeTried(ProcessMemory memory);

// For the errno of PerfEvent::Open, or for 0 if it opened and MapRing failed.
const char* ExplainPerfFailure(int open_error);

// Whether that errno says only that something has run out, which fewer events might not.
bool IsPerfShortage(int open_error);

}  // namespace planetrace::stacks
