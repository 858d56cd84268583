// Tells apart the jobs among imported profiles, which carry no job id of their own.
//
// Profiles belong to one job until there is evidence that they do not: another world size or job
// name, or a rank that occurs twice. Given rank 0 and rank 1 twice each, the four are divided by
// the first clue (time, folder, process groups, step numbers, file name, machine) that yields parts
// with a rank in common. A clue that only separates rank 0 from rank 1, as a folder for each rank
// or a wrong clock does, is passed over, so it never splits a job.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "proto/base/contract.h"

namespace planetrace {

// What one process's profile says about its job. Text is empty where the profile does not say.
struct JobClues {
  int32_t rank = kNoRank;
  int32_t world_size = 0;
  bool is_worker = false;  // A helper of the process with the same path and rank, or of any there.
  std::string job_name;
  std::string process_groups;
  std::string steps;
  std::string machine;
  std::filesystem::path path;
  int64_t start_ns = 0;
  int64_t stop_ns = 0;
};

// Returns each process's job, such as "imported-8-ranks" and "imported-8-ranks-2". The first job's
// name does not depend on which of its ranks are present, so ranks that were imported one by one
// are still one job when their sessions are merged.
std::vector<std::string> NameJobs(std::span<const JobClues> processes);

}  // namespace planetrace
