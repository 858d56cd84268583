#include "server/capture/process_listing.h"

#include "absl/algorithm/container.h"
#include "proto/base/outcome.h"
#include "server/capture/agentless_finder.h"
#include "server/capture/diagnosis.h"
#include "server/capture/host_outcome.h"

namespace planetrace {

v1::ListProcessesResponse BuildListing(const DaemonSnapshot& daemon, const Caller& caller,
                                       const ProcessFilter& filter,
                                       const v1::ListProcessesRequest& request) {
  std::vector<std::shared_ptr<Agent>> agents = daemon.agents;
  std::erase_if(agents, [&](const auto& agent) { return !filter.Matches(*agent); });
  const bool wants_agentless = request.all() || request.diagnose();
  std::vector<v1::Process> agentless;
  if (wants_agentless) {
    agentless = ListAgentless(caller.WithGroups(), filter, request, daemon.agents);
  }

  v1::ListProcessesResponse response;
  v1::Host& host = *response.mutable_host();
  host = NewHostReport(daemon.options.host_name, daemon.options.pod);
  if (request.diagnose()) {
    DiagnoseHost(daemon.options, response);
    DiagnoseAgents(daemon.options, agents, response);
    DiagnoseHistory(daemon.history, agents, response);
    DiagnoseAgentless(agentless, response);
    if (agents.empty() && agentless.empty()) DiagnoseEmptyListing(caller, filter, response);
  }
  // The search reads files of every process, which is too costly for those who poll for progress.
  std::vector<std::string> cut_off;
  if (wants_agentless || (agents.empty() && !request.progress())) {
    cut_off = daemon.unreached.CutOff(filter, daemon.agents);
  }
  ReportUnreached(daemon.unreached.Refusing(filter), cut_off, request.diagnose(), response);

  if (request.progress() && daemon.history != nullptr) {
    const auto is_wanted = [&](const RememberedProcess& one) {
      return filter.Matches(one.process, one.host_pid, one.slurm_job);
    };
    daemon.history->List(is_wanted, request.arguments(), response);
    return response;
  }
  for (const auto& agent : agents) *host.add_processes() = agent->Describe(request.arguments());
  for (const v1::Process& process : agentless) *host.add_processes() = process;
  const auto is_visible = [&](const auto& agent) { return filter.MaySee(*agent); };
  if (agentless.empty() && absl::c_none_of(daemon.agents, is_visible)) {
    AddNote(host, kNoProcessesReason);
  }
  if (request.all() && !caller.reader && !caller.why_no_reader.empty()) {
    AddNote(host, caller.why_no_reader);
  }
  for (const std::string& capture : daemon.running_captures) AddNote(host, capture);
  return response;
}

}  // namespace planetrace
