// Answers ListProcesses, which serves `planetrace ps`, `doctor`, `watch` and the metrics.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/capture/coordinator.h"
#include "server/capture/process_filter.h"
#include "server/capture/unreached_agents.h"
#include "server/history/history.h"

namespace planetrace {

// What the daemon has at the moment of the call.
struct DaemonSnapshot {
  const CoordinatorOptions& options;
  const History* history;  // Null if the daemon keeps none.
  const UnreachedAgents& unreached;
  std::vector<std::shared_ptr<Agent>> agents;  // All that are connected, of any user.
  std::vector<std::string> running_captures;   // Descriptions of those that the caller may see.
};

// It may search /proc and wait for agents, so hold no lock.
v1::ListProcessesResponse BuildListing(const DaemonSnapshot& daemon, const Caller& caller,
                                       const ProcessFilter& filter,
                                       const v1::ListProcessesRequest& request);

}  // namespace planetrace
