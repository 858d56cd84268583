// The jobs and ranks of a session's processes.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "proto/session.pb.h"

namespace planetrace {

// A worker carries its rank's number but is no rank. In old sessions a number alone makes a rank.
bool IsRank(const v1::Process& process);

// The order of tables for people: by job and then by rank, with each rank before its workers.
bool PrecedesByRank(const v1::Process* a, const v1::Process* b);

// One warning for each job that has ranks below its world size on none of the hosts.
std::vector<std::string> MissingRankWarnings(const v1::Manifest& manifest);

// Those warnings go out of date when hosts are added or completed. So they are taken out before,
// which tells whether there were any, and added afterwards.
bool TakeMissingRankWarnings(v1::Manifest& manifest);
void AddMissingRankWarnings(v1::Manifest& manifest);

// A job is named after the address where its ranks meet, and the first host may know that as
// localhost while the others use its name. This gives that host's processes the others' job.
// Before that, it parts ranks that share a name but not a world size, such as a scheduler's task
// and the ranks of a torchrun beside it: all but the largest world become "NAME/world-of-N".
void ReconcileJobNames(v1::Manifest& manifest);

// A daemon that gives no roles sends whole command lines, which may hold secrets, without being
// asked. So do the sessions that it stored. This shortens them as a newer daemon would have.
void LeaveOutUnaskedArguments(v1::Host& host);

struct JobRanks {
  int32_t world_size = 0;
  std::map<int32_t, std::set<std::pair<int32_t, std::string>>> ranks;  // Their pids and hosts.
};

// The jobs of the sessions that have been merged so far.
class KnownJobs {
 public:
  void Add(const v1::Host& host);

  // Two runs can have one name, such as the address that their launcher met at. A job of `added` is
  // renamed "NAME#2" if that job is known with another world size, or with another process as one
  // of its ranks. Parts of one job, and several captures of it, keep their name.
  void KeepApart(v1::Manifest& added) const;

 private:
  std::map<std::string, JobRanks> jobs_;
};

}  // namespace planetrace
