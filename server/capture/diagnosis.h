// What `planetrace doctor` learns from a daemon.
#pragma once

#include <memory>
#include <vector>

#include "proto/profiler.pb.h"
#include "server/agents/agent.h"
#include "server/capture/coordinator.h"
#include "server/capture/process_filter.h"
#include "server/history/history.h"

namespace planetrace {

void DiagnoseHost(const CoordinatorOptions& options, v1::ListProcessesResponse& response);

// Asks all the agents at once, and waits for them briefly.
void DiagnoseAgents(const CoordinatorOptions& options,
                    const std::vector<std::shared_ptr<Agent>>& agents,
                    v1::ListProcessesResponse& response);

// `history` is null if the daemon keeps none.
void DiagnoseHistory(const History* history, const std::vector<std::shared_ptr<Agent>>& agents,
                     v1::ListProcessesResponse& response);

// Each process's notes say what its samples would lack.
void DiagnoseAgentless(const std::vector<v1::Process>& processes,
                       v1::ListProcessesResponse& response);

// Says where else the job may be.
void DiagnoseEmptyListing(const Caller& caller, const ProcessFilter& filter,
                          v1::ListProcessesResponse& response);

// Adds the texts of UnreachedAgents, as findings or else as the host's notes.
void ReportUnreached(const std::vector<std::string>& refusing,
                     const std::vector<std::string>& cut_off, bool as_findings,
                     v1::ListProcessesResponse& response);

}  // namespace planetrace
