#include <map>
#include <memory>

#include "client/commands/cluster_flags.h"
#include "client/commands/terminal.h"
#include "client/session/fold_hosts.h"
#include "client/session/jobs.h"
#include "client/session/message_json.h"
#include "client/transport/survey.h"
#include "proto/base/outcome.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

struct PsFlags {
  bool json = false;
  bool all = false;
  bool arguments = false;
  ClusterFlags cluster;
};

std::string RankCell(const std::set<int32_t>& ranks, int32_t world_size) {
  if (ranks.empty()) return "-";
  return world_size <= 0 ? BriefRanks(ranks) : absl::StrCat(BriefRanks(ranks), "/", world_size);
}

const char* AgentCell(const v1::Process& process) {
  if (!process.no_agent()) return "yes";
  return process.status() == kFailed ? "no, unreadable" : "no, readable";
}

// Processes that share a row.
struct ProcessRow {
  void Add(const v1::Host& host, const v1::Process& process) {
    if (hosts.empty() || hosts.back() != host.name()) hosts.push_back(host.name());
    if (process.rank() != kNoRank) ranks.insert(process.rank());
    if (count++ == 0 || PrecedesByRank(&process, first)) first = &process;
  }

  const v1::Process* first = nullptr;
  size_t count = 0;
  std::vector<std::string> hosts;
  std::set<int32_t> ranks;
};

// With `is_folded`, one for all that differ only in host, pid and rank. Otherwise one each.
std::vector<ProcessRow> GroupProcesses(const v1::Manifest& listing, bool is_folded) {
  std::vector<ProcessRow> groups;
  std::map<std::vector<std::string>, size_t> index_by_cells;
  for (const v1::Host& host : listing.hosts()) {
    for (const v1::Process& process : host.processes()) {
      size_t index = groups.size();
      if (is_folded) {
        const std::vector<std::string> cells = {
            process.job(),      process.role(),    absl::StrCat(process.world_size()),
            AgentCell(process), process.command(), absl::StrCat(process.uid())};
        index = index_by_cells.try_emplace(cells, index).first->second;
      }
      if (index == groups.size()) groups.emplace_back();
      groups[index].Add(host, process);
    }
  }
  std::stable_sort(groups.begin(), groups.end(), [](const ProcessRow& a, const ProcessRow& b) {
    return PrecedesByRank(a.first, b.first);
  });
  return groups;
}

void PrintProcesses(const v1::Manifest& listing, bool with_agent_column) {
  const auto has_processes = [](const v1::Host& host) { return !host.processes().empty(); };
  const bool is_folded = std::ranges::count_if(listing.hosts(), has_processes) > kMostHostsInTable;
  std::vector<std::vector<std::string>> rows = {
      {"HOST", is_folded ? "PROCESSES" : "PID", "JOB", "ROLE", "RANK", "UID", "AGENT", "COMMAND"}};
  for (const ProcessRow& group : GroupProcesses(listing, is_folded)) {
    const v1::Process& process = *group.first;
    rows.push_back({BriefHosts(group.hosts),
                    is_folded ? FormatCount(group.count) : absl::StrCat(process.pid()),
                    process.job(), process.role(), RankCell(group.ranks, process.world_size()),
                    absl::StrCat(process.uid()), AgentCell(process), process.command()});
  }
  if (!with_agent_column) {
    for (std::vector<std::string>& row : rows) row.erase(row.end() - 2);
  }
  if (rows.size() > 1) PrintTable(rows, with_agent_column ? "lrllrrll" : "lrllrrl");
  if (is_folded) PrintDiagnostic("--json, --rank or fewer hosts list each process.");
  std::vector<std::string> reasons;
  for (const v1::Host& host : listing.hosts()) {
    for (const v1::Process& process : host.processes()) {
      if (!process.no_agent() || process.reason().empty()) continue;
      reasons.push_back(absl::StrCat(host.name(), " pid ", process.pid(), ": ", process.reason()));
    }
  }
  PrintFolded(reasons);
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
  std::vector<std::string> failures;
  std::vector<std::string> notes;
  for (const auto& answer :
       SurveyHosts(cluster->hosts, request, flags.cluster.connection.timeout())) {
    const v1::Host& host = *listing.add_hosts() = answer.host();
    if (answer.daemon_id().empty()) {
      failures.push_back(absl::StrCat(host.name(), ": ", host.reason()));
    } else if (!flags.json) {
      if (host.processes().empty()) {
        notes.push_back(absl::StrCat(host.name(), ": no processes",
                                     flags.all ? "" : " (--all also lists those with no agent)"));
      }
      for (const std::string& note : host.notes()) notes.push_back(host.name() + ": " + note);
    }
  }
  PrintFolded(failures, "planetrace: ");
  PrintFolded(notes);
  ReconcileJobNames(listing);
  if (flags.json) {
    PrintVerbatim(ToJson(listing));
  } else {
    PrintProcesses(listing, /*with_agent_column=*/flags.all);
  }
  if (failures.empty()) return kExitComplete;
  return std::ssize(failures) == listing.hosts_size() ? kExitFailed : kExitPartial;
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
