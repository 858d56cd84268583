// Which Slurm job a process is in. The first of these that tells counts:
//
//   source                 needs
//   its cgroup             Slurm's cgroup plugins
//   slurmstepd's title     that slurmstepd is still an ancestor
//   SLURM_JOB_ID           an agent that tells, or the right to read the environment
//
// Any user may read the first two. Only they tell the components of a heterogeneous job apart,
// since srun gives all of those the first one's SLURM_JOB_ID.
//
// Each function returns an id like "4242", or nothing. `proc` is where /proc is.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>

#include "absl/strings/string_view.h"

namespace planetrace {

// By the first two sources. It never reads the process's memory, and so never waits for it.
std::string SlurmJobAround(const std::filesystem::path& proc, pid_t pid);

// By the variables that it was started with, or else those of its nearest ancestor that has one.
std::string SlurmJobInEnvironment(const std::filesystem::path& proc, pid_t pid);

// From the `job` that an agent has made of its variables, like "slurm-4242/gpu01:29500".
std::string SlurmJobInName(absl::string_view job);

}  // namespace planetrace
