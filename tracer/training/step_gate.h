// Keeps the agent's own stalls, such as attaching CUPTI, from harming a job or being laid at its
// door. A tracer can hold the training loop between two steps, and can have a step that it delays
// marked as cut, which keeps that step out of every comparison.
#pragma once

#include <cstdint>

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// For one tracer's thread. Waits until a step begins, unless none is under way. From then on, a
// thread that begins a step waits for OpenStepGate. False if `deadline_ms` came first.
bool CloseStepGate(int64_t deadline_ms);
void OpenStepGate();

// Steps that overlap its life are cut.
class AgentStall {
 public:
  AgentStall();
  ~AgentStall();
};

// For the thread that has just begun a step. Returns what StalledSince needs.
uint32_t PassStepGate();
bool StalledSince(uint32_t passage);

void ResetStepGateAfterFork();

}  // namespace planetrace::agent

#pragma GCC visibility pop
