#include "tracer/training/training_tracer.h"

#include <utility>

#include "tracer/agent/join_wait.h"
#include "tracer/agent/notes.h"
#include "tracer/agent/tracers.h"
#include "tracer/python/attachment.h"
#include "tracer/python/watched_modules.h"
#include "tracer/training/framework_hooks.h"
#include "tracer/training/gc_hook.h"
#include "tracer/training/loop.h"
#include "tracer/training/runs.h"
#include "tracer/training/torch_hooks.h"

namespace planetrace::agent {
namespace {

std::atomic<bool> gc_helper_is_running;
// What this run has told its captures.
bool has_reported_torch_hooks;
bool has_reported_gc_hook;

void HookInterpreterForTraining() {
  // The list is found as the interpreter starts, unless CUDA or NVTX has loaded the agent later.
  if (GetGcHookState() == GcHookState::kUnknown) {
    FindGcCallbacks();
    WatchModules();
    HookLoadedFrameworks();
  }
  UpdateGcHook();
}

// The GIL may be held for good, so a thread of its own asks for it, and nobody waits for that one.
// No collection can be missed meanwhile but those of the moment until the GIL changes hands.
void RequestGcHook() {
  // A Python thread that waits to join has the GIL, and puts the hook in itself as it goes on.
  if (JobIsWaitingToJoin()) return;
  const GcHookState state = GetGcHookState();
  if (KnownPythonSupport() != PythonSupport::kSupported || python.is_initialized() == 0 ||
      (state != GcHookState::kOut && state != GcHookState::kUnknown) ||
      gc_helper_is_running.exchange(true)) {
    return;
  }
  const auto help = [](void* /*unused*/) {
    RunWithGil(HookInterpreterForTraining);
    gc_helper_is_running = false;
  };
  if (!StartThreadForJob(help, nullptr))
    gc_helper_is_running = false;  // The next tick tries again.
}

// These are no losses, since nobody has asked for steps by name.
void RemarkOnMissingHooks() {
  if (TorchHooksFailed() && !std::exchange(has_reported_torch_hooks, true)) {
    LastingRemark(Source::kTraining,
                  "no steps or phases, because this PyTorch enters its ranges in an unknown way: "
                  "use PyTorch 2.1 to 2.16, or mark the steps with planetrace.step");
  }
  if (GetGcHookState() == GcHookState::kUnsupported && !std::exchange(has_reported_gc_hook, true)) {
    LastingRemark(
        Source::kTraining,
        "no garbage collections, because this build of Python %s differs from the usual ones",
        python.version);
  }
}

void TickTraining() {
  RequestGcHook();
  // A thread may have begun an event just as the run did, without seeing the run.
  AnnounceOpenLoopEvents();
  RemarkOnMissingHooks();
}

void PrepareTraining(int64_t /*timeout_ms*/) {
  has_reported_torch_hooks = has_reported_gc_hook = false;
  SetGcHookWanted(true);
  TickTraining();
}

void StartTraining() {
  BeginTrainingRun();
  AnnounceOpenLoopEvents();
}

void StopTraining() {
  EndTrainingRun();
  SetGcHookWanted(false);
  RemarkOnMissingHooks();
}

void ResetTrainingAfterFork() {
  EndTrainingRun();
  SetGcHookWanted(false);
  gc_helper_is_running = false;
  ResetLoopsAfterFork();
}

}  // namespace

constinit const Tracer kTrainingTracer = {
    .name = "training",
    .source = Source::kTraining,
    .never_blocks = true,
    .wanted =
        [](const abi::Message& request) { return request.Number(abi::field::kTraining) != 0; },
    .prepare = PrepareTraining,
    .start = StartTraining,
    .pause = EndTrainingRun,
    .tick = TickTraining,
    .stop = StopTraining,
    .after_fork = ResetTrainingAfterFork};

}  // namespace planetrace::agent
