// Says why a job stands still at the end of a capture, by following who waits for whom.
//
// The model is a graph of ranks and *meetings*. A meeting is a collective, send or receive that
// some ranks have entered and that has not finished. A rank points to the meetings that it is in,
// and a meeting to the members that have yet to come:
//
//   rank 0 --> recv 7 from rank 2 --> rank 2 --+
//                                              +--> all_reduce 31 of {1, 2, 3} --> rank 3
//                                     rank 1 --+
//
// Rank 2 keeps rank 0 waiting, but it waits too, so it is a victim. Rank 3 waits for nobody. It is
// at fault, and its stack says why. Every path ends in one of four ways, which are the findings:
//
//   absent     at a rank that waits for nobody
//   mismatch   at a meeting whose members have called different things. The minority is at fault.
//   deadlock   in a circle of meetings
//   stalled    at a meeting that lacks no captured member. Nobody is blamed.
//
// A job with no meetings has stalled if it made steps and now stays in one place.
//
// A wait is a hang only once it has outlasted the job's own pauses: see Patience in members.h.
// wait_graph.h says where the arrows come from, and hang_verdict.h which ends of paths are blamed.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

// A job in which a rank has died is judged as it was at that moment.
// If ranks wait for another when the capture ends, but not yet for long enough to call it a hang,
// `notes` gains a sentence on that.
std::vector<Finding> FindingsOnHangs(const Profile& profile, const Job& job,
                                     std::vector<std::string>* notes = nullptr);

bool IsAboutHang(const Finding& finding);  // Whether it is of one of the four kinds.

// Whether enough of the job was recorded that a hang would have been found.
bool CanShowHang(const Profile& profile, const Job& job);

}  // namespace planetrace::report
