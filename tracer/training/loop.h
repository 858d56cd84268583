// Follows each thread's training loop: its steps, their phases, and its compilations.
//
// The hooks in the job's libraries call these functions from the job's start, with or without a
// capture, so a step's number is the job's own count. None of them waits for anything but the
// gate of step_gate.h.
#pragma once

#include <cstdint>
#include <string_view>

#include "tracer/training/loop_event.h"
#include "tracer/training/pacer.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// What tells of a thread's steps. Of those that a thread has shown, the last in this list counts.
enum class StepSource : uint8_t {
  kNone,
  kAnyJit,         // A jitted function that is called again and again.
  kTrainingJit,    // One that is named like a training step.
  kNumberedRange,  // A range with a name like "step 12".
  kOptimizer,
  kMarker,  // The job says that this is a step, and which.
};

// The forward pass has no hook. It is the time from the last of these to a backward pass.
enum class Phase : uint8_t { kLoading, kBackward, kOptimizer };

// False if the thread is in that phase already, or compiles. The call then needs no end.
bool BeginPhase(Phase phase);
void EndPhase(Phase phase);
// Ends Phase::kOptimizer, and perhaps the step.
void EndOptimizerStep(CalleeId optimizer);

// For the end of an outermost call. `describe` gives the function's name, if a step begins.
void OnJitCalled(StepSource source, void* function,
                 void (*describe)(void* function, EventDescription& step));

// False if something else gives the thread its steps. A marked step that is open is ended.
bool BeginMarkedStep(StepSource source, std::string_view name, int64_t number);
void EndMarkedStep();

// Whether any thread has ever begun a step or a backward pass, so that steps can be expected.
bool ShowsTraining();

// False if the thread is compiling already. The call then needs no end.
bool BeginCompilation(const EventDescription& description);
void EndCompilation(Args args);

// For an agent that found the job under way, and so cannot count from its start.
void CountStepsFromCapture();

// For the tracer's thread: writes the events that are open, and that this run has not seen begin.
void AnnounceOpenLoopEvents();

// In the child, which begins with no step and counts from 0.
void ResetLoopsAfterFork();

}  // namespace planetrace::agent

#pragma GCC visibility pop
