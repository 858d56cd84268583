// Finds the meetings that a recording leaves out.
//
// Jobs also wait for each other in ways that show as no kernel, such as an exchange on the host. An
// idle GPU then looks as if its rank were at work. But ranks that go idle at different times and
// resume at the same moment, step after step, are waiting.
//
//     rank 0   ====         ====
//     rank 1   ===========  ====
//     rank 2   =======      ====
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Adds them to the graph. Their calls come after the recorded ones, again by lane and then by
// start.
void InferMeetings(const Profile& profile, JobGraph& graph);

}  // namespace planetrace::report
