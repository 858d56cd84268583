// Whether the training tracer records. A run lasts from one of its starts to the next pause or
// stop, when the daemon cuts whatever the run has left open.
#pragma once

#include <cstdint>

#include "tracer/agent/events.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// For the tracer's thread.
void BeginTrainingRun();
void EndTrainingRun();

// The number of the run, or 0 between runs. An event is ended only in the run that began it.
uint32_t TrainingRun();
// When that run began.
uint64_t TrainingRunStartTicks();

// For a thread of the job, before it begins an event. Returns the run to write it in, or 0.
uint32_t JoinTrainingRun();

}  // namespace planetrace::agent

#pragma GCC visibility pop
