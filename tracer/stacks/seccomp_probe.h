// A seccomp filter may answer a system call by killing the process, and does not say in advance
// which calls those are. systemd's SystemCallFilter=@system-service does so for perf_event_open.
#pragma once

namespace planetrace::stacks {

// Whether the calling thread would survive that system call, which may still fail. Without a filter
// this only reads /proc. With one, a short-lived child makes the call with -1 for each argument,
// which must be harmless. It is false where that cannot be tried safely.
//
// It takes a descriptor for a moment, and up to some milliseconds: ask once, and keep the answer.
bool SurvivesSystemCall(long number);

}  // namespace planetrace::stacks
