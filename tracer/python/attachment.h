// Puts the hooks in and takes them out, which needs the GIL, at moments when that is safe.
//
// The GIL may never come, so a thread of its own waits for it. A thread that asks for the GIL
// during a fork or the interpreter's shutdown can hang or crash the job, so those close a gate.
#pragma once

#include <cstdint>

namespace planetrace::agent {

// These are for the tracer's thread.

// Returns by `deadline_ms`; the change is then made whenever the GIL comes.
void SetHooksWanted(bool wanted, int64_t deadline_ms);
// Covers an interpreter or a thread that has come since.
void MaintainHooks();
// Runs `read` unless there is no interpreter to read, and keeps it from ending meanwhile.
void WhileInterpreterLives(void (*read)());

// For any thread.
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
