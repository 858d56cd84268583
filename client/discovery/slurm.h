// Asks Slurm's own tools where a job runs, and which jobs an id stands for.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace planetrace {

struct SlurmNode {
  std::string name;
  std::string address;  // Where Slurm itself reaches it. The name need not resolve.
};

struct SlurmJobs {
  // As the jobs' processes have them. Each task of an array, and each component of a heterogeneous
  // job, has an id of its own.
  std::vector<std::string> ids;
  std::vector<SlurmNode> nodes;    // Each once.
  std::vector<std::string> ended;  // Those that were named, and of which nothing is running.
};

// Each of `lists` has these, between commas:
//
//   4242     a job, with all its components. For an array, its only running task.
//   4242+1   one component of a heterogeneous job
//   4242_3   one task of an array
//   4242_*   all its running tasks
//
// If no part of it is running, the parts that have ended count in their place.
absl::StatusOr<SlurmJobs> FindSlurmJobs(const std::vector<std::string>& lists,
                                        absl::Duration timeout);

}  // namespace planetrace
