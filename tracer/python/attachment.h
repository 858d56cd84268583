// Puts the interpreter's hooks in and takes them out, which needs the GIL, at moments when that is
// safe.
//
// A job may hold the GIL in native code for as long as it likes. So the tracer's thread never asks
// for it: a short-lived helper thread does, and the tracer waits for that only so long. A thread
// that asks for the GIL during a fork or the interpreter's shutdown can hang or crash the job, so
// those two close a gate that the helper must pass.
#pragma once

#include <cstdint>

namespace planetrace::agent {

// These are for the tracer's thread.

// Returns by `deadline_ms`; the change is then made whenever the GIL comes.
void SetHooksWanted(bool wanted, int64_t deadline_ms);
// Takes the GIL once more, and writes the names of Python's threads. Returns by `deadline_ms`.
void VisitInterpreter(int64_t deadline_ms);
// Hooks an interpreter that has started since, and threads that have lost or never had their hook.
void MaintainHooks();
// Runs `read` unless there is no interpreter to read, and keeps it from ending meanwhile.
void WhileInterpreterLives(void (*read)());

// For a helper thread that nobody waits for, since the GIL may never come. Does nothing if the
// interpreter has ended.
void RunWithGil(void (*work)());

// For any thread.
// It has run its atexit functions and can no longer be hooked, but finalizers may still be running.
bool InterpreterIsFinalizing();
bool HooksAreIn();
bool IsWaitingForGil();

// These are for the job's threads, with the GIL.

void OnInterpreterStart();
// Under `planetrace record`, it returns with the hooks in.
void StartAgentHoldingGil();
// After the rank may have changed: lets a capture of that rank miss none of its events.
void JoinCaptureIfRankIsNew();
// For the child of a fork that was not made by the main thread. When that thread returns, the
// interpreter may be left with no thread state, and CPython 3.11 and 3.12 then abort if anyone asks
// for the GIL. This leaves an unused state behind at that moment.
void KeepThreadStateAfterThisThread();
void BeforePythonForks();
void AfterPythonForksInParent();

void ResetAttachmentAfterFork();

}  // namespace planetrace::agent
