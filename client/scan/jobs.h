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

// "rank 3", or "ranks 3, 8-15". A long list is shortened.
std::string RanksText(const std::vector<RankRange>& ranges);

// "rank 3 of 4", or "ranks 2-7 of 8 in job 2".
std::string UncapturedRanksText(const Job& job);

}  // namespace planetrace::report
