// Sorts processes into jobs, and finds the ranks that a job lacks.
//
// A session names each process's job and role. Where it does not, or where one name covers two
// processes that both work as the same rank, jobs are told apart by their world size, then by when
// they ran, then by the pace of their steps, and then by their command. Each life of a job
// that was restarted counts as a job: see jobs_lives.h.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "proto/scan/profile.h"
#include "proto/session.pb.h"

namespace planetrace::report {

// Fills Profile::jobs, orders the processes by job, and sets their job, role and label. `records`
// has one for each of them. The ranks of `unselected` are left out, but were captured.
void AssignJobs(std::span<const v1::Process* const> records,
                std::span<const v1::Process* const> unselected, Profile& profile);

// The processes that stand for a job: its members, or all of them if it has none.
inline const std::vector<int>& MembersOrAll(const Job& job) {
  return job.members.empty() ? job.processes : job.members;
}

}  // namespace planetrace::report
