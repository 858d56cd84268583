// Runs a job's graph with any times.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Sets JobGraph::order, and where each lane starts. Calls that were paired wrongly can make ranks
// wait for each other in a circle. The earliest of those waits is then dropped.
void OrderNodes(JobGraph& graph);

// The mean length of a step, of those from the index `from` on.
double ReplayStepNs(const JobGraph& graph, const Times& times, int from = 0);

// The mean length of all steps, as they were recorded.
double MeasuredStepNs(const JobGraph& graph);

}  // namespace planetrace::report
