#pragma once

#include "proto/scan/profile.h"

namespace planetrace::report {

// Another sampler's file says how often each stack was seen, but not when. The length and order of
// such a process's stays in a stack are made up, so they are no evidence of a slow call or a hang.
inline bool HasUntimedSamples(const ProcessProfile& process) {
  return process.is_imported && process.samples > 0;
}

}  // namespace planetrace::report
