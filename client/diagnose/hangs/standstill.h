// Tells a process that has stopped making steps from one that rests or does other work.
//
//   blocked on a lock, a loader or the GIL        stands still, even if no whole step was seen
//   the first two, while a helper is busy         stands still after half a minute
//   waits for its GPU                             stands still
//   blocked in a function that the loop calls     stands still
//   sleeps or reads in the loop, or further out   rests between work
//   runs or reads once the loop has returned      has finished training
//   waits for requests, and has no optimizer      is an idle server
//   runs in one function                          stands still after half a minute
//   moves through many functions, or compiles     is at work
#pragma once

#include "client/diagnose/hangs/members.h"

namespace planetrace::report::hang {

// For a member that waits in no collective, and that no other waits for.
bool StandsStill(const Profile& profile, const Job& job, const Standing& standing,
                 const Member& member);

}  // namespace planetrace::report::hang
