#include "tracer/training/step_gate.h"

#include "tracer/agent/system.h"
#include "tracer/training/loop.h"

namespace planetrace::agent {
namespace {

// The job goes on even if the tracer hangs.
constexpr int64_t kLongestHoldMs = 10'000;

enum class Gate : uint32_t { kOpen, kClosesAtNextStep, kClosed };

Watched<Gate> step_gate;
std::atomic<uint32_t> stall_edges;  // Odd during a stall.

}  // namespace

bool CloseStepGate(int64_t deadline_ms) {
  constexpr int64_t kPollMs = 10;
  step_gate.Set(Gate::kClosesAtNextStep);
  // A marked step can end with no other beginning, and nothing wakes this thread then.
  while (AnyStepIsOpen()) {
    if (step_gate.WaitUntil([](Gate now) { return now == Gate::kClosed; }, NowMs() + kPollMs))
      break;
    if (NowMs() >= deadline_ms && step_gate.Replace(Gate::kClosesAtNextStep, Gate::kOpen)) {
      return false;
    }
  }
  step_gate.Set(Gate::kClosed);
  return true;
}

void OpenStepGate() { step_gate.Set(Gate::kOpen); }

AgentStall::AgentStall() { ++stall_edges; }
AgentStall::~AgentStall() { ++stall_edges; }

uint32_t PassStepGate() {
  const uint32_t passage = stall_edges;
  if (step_gate.Get() == Gate::kOpen) return passage;
  step_gate.Replace(Gate::kClosesAtNextStep, Gate::kClosed);
  if (!step_gate.WaitUntil([](Gate now) { return now != Gate::kClosed; },
                           NowMs() + kLongestHoldMs)) {
    OpenStepGate();
  }
  return passage;
}

bool StalledSince(uint32_t passage) { return passage % 2 != 0 || passage != stall_edges; }

void ResetStepGateAfterFork() {
  OpenStepGate();
  stall_edges = 0;
}

}  // namespace planetrace::agent
