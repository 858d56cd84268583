// Pairs each send with its receive.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

// Tells which lane is at the other end of a send or a receive.
class PeerFinder {
 public:
  PeerFinder(const Profile& profile, const JobGraph& graph);
  int LaneOf(const Collective& event);

 private:
  const Profile& profile_;
  absl::flat_hash_map<int, int> by_rank_;
  absl::flat_hash_map<std::pair<uint64_t, int>, int> by_group_rank_;
  absl::flat_hash_map<NameId, std::vector<int>> members_;
};

// Adds a meeting for each pair among the graph's calls.
void MeetInTransfers(const Profile& profile, JobGraph& graph);

}  // namespace planetrace::report
