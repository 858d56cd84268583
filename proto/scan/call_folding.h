// Makes a process's collectives fit into a list of a given length, without losing any step.
//
// Ten thousand ranks with a thousand collectives in each step are too many to keep one by one. But
// to tell which rank is slow, it is enough to know how long each waited in each step: the rest is
// its own work. So only the latest collectives are kept, and all are folded into that one figure.
//
//   step 1              step 2              step 3
//   ==.==..===.....     ==..==.====....     ==.==..====....      `=` is work and `.` waiting
//   waited 8            waited 7            waited 7, and its three collectives
#pragma once

#include "proto/scan/profile.h"

namespace planetrace::report {

// What would stand in for the collectives that the process has now.
Folding FoldingOf(const Profile& profile, const ProcessProfile& process);

// For a process whose list has its latest collectives. It drops the earliest steps, and those whose
// collectives or phases do not fit. They still count in its totals.
void KeepLatest(size_t max_kept, ProcessProfile& process);

// Leaves at most `max_kept` collectives, and sets `folding` if that drops any. A process without
// steps has nothing to fold them into, so it keeps the earliest.
void FoldCollectives(const Profile& profile, size_t max_kept, ProcessProfile& process);

}  // namespace planetrace::report
