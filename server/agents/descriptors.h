// What the daemon does when it runs out of file descriptors.
#pragma once

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace planetrace {

// A listener that cannot accept stays readable, so it is left alone for this long.
inline constexpr absl::Duration kAcceptPause = absl::Milliseconds(100);

// RESOURCE_EXHAUSTED, which is also logged, when only a few descriptors are left. Agents and new
// captures do not get those, so that a client can still connect and be told what is wrong.
absl::Status CheckDescriptors();

// Takes accept(2)'s errno. If the daemon lacks a resource, logs that and returns true: the caller
// should then wait for kAcceptPause. Any other error concerns one connection alone.
bool NoteFailedAccept(int error);

}  // namespace planetrace
