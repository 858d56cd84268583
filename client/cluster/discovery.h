// From what the user typed to the daemons that are meant.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cluster/dialer.h"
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

// With no source at all, nothing. INVALID_ARGUMENT and OUT_OF_RANGE are the user's mistakes.
absl::StatusOr<std::vector<Target>> DiscoverTargets(const HostSources& sources, Dialer& dialer,
                                                    absl::Duration timeout);

}  // namespace planetrace
