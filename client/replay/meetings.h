// Finds each lane's calls, who meets whom in them, and how long each waits for the others.
#pragma once

#include "client/replay/job_graph.h"

namespace planetrace::report {

enum class Direction { kCollective, kSend, kReceive, kBoth };

// Remembers what each name of a call says, since working that out is slow.
class Directions {
 public:
  explicit Directions(const Names& names) : names_(names) {}
  Direction Of(const Collective& event);

 private:
  const Names& names_;
  absl::flat_hash_map<NameId, Direction> known_;
};

// Sets the graph's calls, by lane and then by start, with its meetings and measured transfer times.
void FindMeetings(const Profile& profile, const Job& job, JobGraph& graph);

}  // namespace planetrace::report
