#include <memory>

#include "client/commands/cluster_flags.h"
#include "client/commands/terminal.h"
#include "client/session/jobs.h"
#include "client/session/manifest.h"
#include "client/transport/survey.h"
#include "proto/base/outcome.h"

namespace planetrace {
namespace {

struct PsFlags {
  bool json = false;
  bool all = false;
  bool arguments = false;
  ClusterFlags cluster;
};

std::string RankCell(const v1::Process& process) {
  if (process.rank() == kNoRank) return "-";
  if (process.world_size() <= 0) return absl::StrCat(process.rank());
  return absl::StrCat(process.rank(), "/", process.world_size());
}

const char* AgentCell(const v1::Process& process) {
  if (!process.no_agent()) return "yes";
  return process.status() == kFailed ? "no, unreadable" : "no, readable";
}

void PrintProcesses(const v1::Manifest& listing, bool with_agent_column) {
  std::vector<std::vector<std::string>> rows = {
      {"HOST", "PID", "JOB", "ROLE", "RANK", "UID", "AGENT", "COMMAND"}};
  for (const v1::Host& host : listing.hosts()) {
    for (const v1::Process& process : host.processes()) {
      rows.push_back({host.name(), absl::StrCat(process.pid()), process.job(), process.role(),
                      RankCell(process), absl::StrCat(process.uid()), AgentCell(process),
                      process.command()});
    }
  }
  if (!with_agent_column) {
    for (std::vector<std::string>& row : rows) row.erase(row.end() - 2);
  }
  if (rows.size() > 1) PrintTable(rows, with_agent_column ? "lrllrrll" : "lrllrrl");
  for (const v1::Host& host : listing.hosts()) {
    for (const v1::Process& process : host.processes()) {
      if (!process.no_agent() || process.reason().empty()) continue;
      PrintDiagnostic(absl::StrCat(host.name(), " pid ", process.pid(), ": ", process.reason()));
    }
  }
}

int ListHosts(const PsFlags& flags) {
  const absl::StatusOr<Cluster> cluster =
      OpenCluster(flags.cluster, /*may_start_daemon=*/flags.all);
  if (!cluster.ok()) return UsageErrorOrFailure(cluster.status());
  v1::ListProcessesRequest request;
  *request.mutable_filter() = cluster->filter;
  request.set_arguments(flags.arguments);
  request.set_all(flags.all);
  v1::Manifest listing;
  listing.set_format_version(kFormatVersion);
  listing.set_written_by("planetrace " PLANETRACE_VERSION);
  int unanswered = 0;
  for (const auto& answer :
       SurveyHosts(cluster->hosts, request, flags.cluster.connection.timeout())) {
    const v1::Host& host = *listing.add_hosts() = answer.host();
    if (answer.daemon_id().empty()) {
      ++unanswered;
      PrintDiagnostic(absl::StrCat("planetrace: ", host.name(), ": ", host.reason()));
    } else if (!flags.json) {
      if (host.processes().empty())
        PrintDiagnostic(host.name() +
                        (flags.all ? ": no processes"
                                   : ": no processes (--all also lists those with no agent)"));
      for (const std::string& note : host.notes()) PrintDiagnostic(host.name() + ": " + note);
    }
  }
  ReconcileJobNames(listing);
  if (flags.json) {
    PrintVerbatim(ToJson(listing));
  } else {
    PrintProcesses(listing, /*with_agent_column=*/flags.all);
  }
  if (unanswered == 0) return kExitComplete;
  return unanswered == listing.hosts_size() ? kExitFailed : kExitPartial;
}

}  // namespace

void AddPsCommand(Program& program) {
  auto flags = std::make_shared<PsFlags>();
  Command command(
      program, "ps", "List the processes that can be captured",
      "  planetrace ps\n  planetrace ps --all\n  planetrace ps 'gpu[01-16]' --rank 0 --json");
  command.Flag("--json", flags->json, "Print hosts[].processes[] as session.json has them")
      .Flag("--all", flags->all, "Also Python processes with no agent, which --pid can read")
      .Flag("--arguments", flags->arguments, "Show whole command lines, which may hold secrets");
  flags->cluster.AddTo(command);
  command.Run([flags] { return ListHosts(*flags); });
}

}  // namespace planetrace
