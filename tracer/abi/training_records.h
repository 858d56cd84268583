// What the records of the tracks kSteps, kPhases and kPauses mean, where that differs from other
// tracks. Nothing here may change.
//
//   kInstant      An event whose meaning was known only at its end, such as a forward pass. `id` is
//                 the ticks at which it began.
//   kRangeStart   An event that was under way when the tracer started. The tracer's thread writes
//                 it, since the job's may be hung, and kOwningThreadKey says whose event it is.
#pragma once

namespace planetrace::abi {

inline constexpr char kOwningThreadKey[] = "_thread";

}  // namespace planetrace::abi
