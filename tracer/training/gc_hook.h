// Records the interpreter's garbage collections.
//
// CPython calls each function of one list before and after a collection, and gc.callbacks is that
// list. The agent leaves the list alone, and points the interpreter at another, whose one function
// records the collection and calls the job's:
//
//   interpreter --> [ the agent's function ] --> gc.callbacks, as the job has made it
//
// So the job neither sees the hook nor can remove it. For a list that is not empty the interpreter
// builds two dicts for each collection, so the hook takes itself out once it is not wanted.
//
// Young collections can come thousands of times a second. One is written only when it brings the
// time of those since the last to a millisecond, and then carries the sum of the others.
#pragma once

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// With the GIL, for each interpreter: finds where it keeps the list. It imports `gc` for a moment.
void FindGcCallbacks();
// With the GIL: puts the hook in if it is wanted, and if that is safe just now.
void UpdateGcHook();

// The rest is for any thread.
void SetGcHookWanted(bool wanted);

enum class GcHookState { kUnknown, kUnsupported, kOut, kIn };
GcHookState GetGcHookState();

}  // namespace planetrace::agent

#pragma GCC visibility pop
