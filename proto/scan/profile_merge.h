// Joins profiles that have read different processes of one session.
#pragma once

#include <span>

#include "proto/scan/renumber.h"

namespace planetrace::report {

// Adds the names, trees, samples, steps and faults of `later` to `whole`, as if its processes had
// been read next. Those are `processes`, which get the numbers of `whole`.
Renumbering MergeProfile(const Profile& later, std::span<ProcessProfile> processes, Profile& whole);

// For times whose details are all names, as they are once their process has been read.
StackTimes Renumbered(const Renumbering& to, const StackTimes& times);

}  // namespace planetrace::report
