// An end that finds the buffer full cannot simply be dropped: what it ends would stay open for as
// long as the buffer lives, and later captures would show a hang that never was. So it is kept
// here, with its time, until the control thread finds room for it.
#pragma once

#include <cstdint>

#include "tracer/abi/records.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

inline constexpr uint32_t kMaxLostEnds = 1024;

// For a kRangeEnd or kTracerStopped of this moment, in the buffer of that generation. It is safe in
// a signal handler.
void KeepLostEnd(abi::RecordType type, uint64_t id, uint32_t generation);

// For the control thread. Writes those ends, and the ends of scopes that idle threads owe. False if
// some still found no room.
bool WriteLostEnds();

}  // namespace planetrace::agent

#pragma GCC visibility pop
