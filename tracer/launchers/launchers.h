// What launchers and schedulers tell a process through its environment. The agent asks
// about its own process, and the daemon about one that has no agent.
#pragma once

#include <string_view>

namespace planetrace::launchers {

class Variables {
 public:
  // `variables` is like `environ`, and stays the caller's. In a job, use `environ` itself only
  // where the job cannot be in setenv.
  explicit Variables(const char* const* variables) : variables_(variables) {}

  // Empty if it is not set, or `name` is null.
  std::string_view Text(const char* name) const;

 private:
  const char* const* variables_;
};

using JobText = char[256];

struct Launch {
  bool operator==(const Launch&) const = default;

  const char* variable = "";  // The one that gave the rank.
  int rank = -1;
  int local_rank = -1;
  int world_size = 0;
};

// The innermost launcher's.
Launch ReadLaunch(Variables variables);

// Lightning tells each process only its local rank, and the process works out the rest. -1 if no
// launcher has done so.
int ReadLoneLocalRank(Variables variables);

// These two write what abi::field::kLaunch and kAllLaunches describe, and leave out what does not
// fit.
using LaunchesText = char[256];
void AppendLaunch(const Launch& launch, LaunchesText& text);
void DescribeAllLaunches(Variables variables, LaunchesText& text);

// Names the job in a way that all its ranks agree on, such as "slurm-4242/node1:29500". It is empty
// if nothing tells this job from another. `rendezvous` is where the framework's ranks meet, as
// "host:port" or a URL, if the framework was told so directly.
void NameJob(Variables variables, const Launch& launch, std::string_view rendezvous, JobText& name);

}  // namespace planetrace::launchers
