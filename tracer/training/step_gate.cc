#include "tracer/training/step_gate.h"

#include "tracer/agent/system.h"
#include "tracer/python/interpreter.h"

namespace planetrace::agent {
namespace {

// The job goes on even if the tracer hangs.
constexpr int64_t kLongestHoldMs = 10'000;

enum class Gate : uint32_t { kOpen, kClosesAtNextStep, kClosed };

Watched<Gate> step_gate;
std::atomic<uint32_t> stall_edges;  // Odd during a stall.

}  // namespace

bool CloseStepGate(int64_t deadline_ms, bool (*is_called_off)()) {
  constexpr int64_t kPollMs = 10;
  const auto is_closed = [](Gate now) { return now == Gate::kClosed; };
  step_gate.Set(Gate::kClosesAtNextStep);
  while (true) {
    const bool has_closed = step_gate.WaitUntil(is_closed, NowMs() + kPollMs);
    if (is_called_off() || (!has_closed && NowMs() >= deadline_ms)) break;
    if (has_closed) return true;
  }
  OpenStepGate();
  return false;
}

void OpenStepGate() { step_gate.Set(Gate::kOpen); }

void PassStepGate() {
  if (step_gate.Get() == Gate::kOpen) return;
  // The GPU's queued work may need Python to finish, as for a host callback.
  const KeepErrno keep_errno;
  PyThreadState* thread = python.save_thread();
  step_gate.Replace(Gate::kClosesAtNextStep, Gate::kClosed);
  const auto lets_pass = [](Gate now) { return now != Gate::kClosed; };
  if (!step_gate.WaitUntil(lets_pass, NowMs() + kLongestHoldMs)) OpenStepGate();
  python.restore_thread(thread);
}

AgentStall::AgentStall() { ++stall_edges; }
AgentStall::~AgentStall() { ++stall_edges; }

uint32_t StallMark() { return stall_edges; }

bool StalledSince(uint32_t mark) { return mark % 2 != 0 || mark != stall_edges; }

void ResetStepGateAfterFork() {
  OpenStepGate();
  stall_edges = 0;
}

}  // namespace planetrace::agent
