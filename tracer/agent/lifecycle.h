// When the agent starts, and what it does as the process forks and exits.
//
// Loading the library starts nothing, so a shell or any other program that inherits LD_PRELOAD
// keeps its single thread. The agent starts when a source of events shows itself.
#pragma once

#include "tracer/agent/writer.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// The priority of constructors that copy settings from the environment, before the agent can start.
inline constexpr int kSettingsFirst = 101;

// Starts the agent's threads, once a process. If a capture is running, it waits briefly to join.
void StartAgent();

// Ends the agent's threads, and with them any capture of this process. If it returns true, call
// ResumeAgent afterwards.
bool PauseAgent();
void ResumeAgent();

// Set in a forked child until its first event, since most children only go on to exec.
extern std::atomic<bool> restart_is_due;

// Whether to record a new event of that level.
inline bool WantsEvent(int level = 1) {
  if (restart_is_due.load(std::memory_order_relaxed)) [[unlikely]] {
    StartAgent();
  }
  return Recording(level);
}

void SetCaptureLevel(int level);
// The one place that sets the level which the job's inline checks read: the highest that a
// capture or the sink wants.
void PublishLevel();

// Gives the tracers a moment to hand over what they hold. For a tracer's own atexit handler.
void BeforeExit();

}  // namespace planetrace::agent

#pragma GCC visibility pop
