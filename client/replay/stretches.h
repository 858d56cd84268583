// Divides each lane's work into stretches that can be compared with its peers'.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Where a lane enters one of its recorded calls.
struct CallEntry {
  int segment = kNone;     // The one that ends there.
  bool is_queued = false;  // It waited behind another call, so when it was issued is not known.
};

// Sets Lane::stretches. `entries` has one for each of the graph's recorded calls.
void FindStretches(const Profile& profile, std::span<const CallEntry> entries, JobGraph& graph);

}  // namespace planetrace::report
