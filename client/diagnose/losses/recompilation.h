// Finds compilations that go on after start-up.
//
// A compilation is a recompilation if the compiler gave a reason for it, or if the function was
// compiled in an earlier step. Its first for evaluation is start-up all the same. Several
// in one step are not: JAX compiles `add` once for each shape that it meets there.
//
//   step        0          1     ...    40      ...    80      ...    100
//   compiles    f add add  f            f              f              evaluate
//               start-up   warm-up      again          again          start-up
//
// Those in a job's first steps are warm-up unless they go on, since that is how torch.compile
// learns which sizes vary. If the recording begins after those steps, a function that is compiled
// again and again was known before, so that its first compilation in the recording counts as well.
#pragma once

#include <optional>

#include "client/diagnose/findings.h"

namespace planetrace::report {

bool CanShowRecompilation(const ProcessProfile& process);

std::optional<Finding> FindRecompilation(const Profile& profile, const Job& job);

}  // namespace planetrace::report
