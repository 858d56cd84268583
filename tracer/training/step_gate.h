// Keeps the agent's own stalls, such as attaching CUPTI, from harming a job or being laid at its
// door. A tracer can hold the training loop between two steps, and can have a step that it delays
// marked as cut, which keeps that step out of every comparison.
#pragma once

#include <cstdint>

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// For one tracer's thread. Waits until a step begins, whose thread then waits for OpenStepGate.
// False, with the gate open, if `deadline_ms` came first or `is_called_off` said so.
bool CloseStepGate(int64_t deadline_ms, bool (*is_called_off)());
void OpenStepGate();

// For the thread that has just begun a step. It has the GIL, and lets go of it while it waits.
void PassStepGate();

// Steps that overlap its life are cut.
class AgentStall {
 public:
  AgentStall();
  ~AgentStall();
};

// A mark in time, from which StalledSince looks.
uint32_t StallMark();
bool StalledSince(uint32_t mark);

void ResetStepGateAfterFork();

}  // namespace planetrace::agent

#pragma GCC visibility pop
