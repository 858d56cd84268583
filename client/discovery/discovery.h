// Turns the hosts that the user named, in any of several ways, into the daemons to dial.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/discovery/slurm.h"
#include "client/discovery/target.h"
#include "proto/base/contract.h"

namespace planetrace {

// The hosts of all sources are joined.
struct HostSources {
  std::vector<std::string> lists;
  std::vector<std::string> files;  // "-" is standard input.
  std::vector<std::string> slurm_jobs;
  std::vector<std::string> dns_names;
  int default_port = kDefaultPort;
};

// Returns every numeric address behind "NAME:PORT".
using NameResolver =
    absl::FunctionRef<absl::StatusOr<std::vector<std::string>>(const std::string& name)>;

// `slurm_nodes` are those of `sources.slurm_jobs`. The result is empty if there is no source.
// INVALID_ARGUMENT and OUT_OF_RANGE mean wrong usage.
absl::StatusOr<std::vector<Target>> DiscoverTargets(const HostSources& sources,
                                                    const std::vector<SlurmNode>& slurm_nodes,
                                                    NameResolver resolve);

}  // namespace planetrace
