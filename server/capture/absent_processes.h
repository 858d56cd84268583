#pragma once

#include <memory>
#include <vector>

#include "server/capture/coordinator.h"
#include "server/capture/process_filter.h"
#include "server/capture/unreached_agents.h"

namespace planetrace {

// Adds to the last report of a capture why processes that it may have wanted are not in it: their
// agents did not reach the daemon, or they have none. For a host with no process at all it searches
// /proc, so hold no lock.
void ExplainAbsentProcesses(const UnreachedAgents& unreached,
                            const std::vector<std::shared_ptr<Agent>>& connected,
                            const Caller& caller, const ProcessFilter& filter, v1::Host& host);

}  // namespace planetrace
