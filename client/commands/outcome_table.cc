#include "client/commands/outcome_table.h"

#include <map>

#include "client/commands/terminal.h"
#include "client/session/fold_hosts.h"
#include "client/session/jobs.h"
#include "proto/base/outcome.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

using OutcomeRow = std::vector<std::string>;

bool HasClockBound(const v1::HostClock& clock) {
  return clock.error_bound_ns() != kUnknownBound && !clock.method().empty();
}

std::string ClockCell(const v1::HostClock& clock) {
  if (!HasClockBound(clock)) return "";
  if (clock.method() == "reference") return "reference";
  return absl::StrCat("±", FormatNanoseconds(clock.error_bound_ns()), " (", clock.method(), ")");
}

// The row for hosts of one status. It has the widest of their clocks' bounds.
OutcomeRow RowOfHosts(const std::vector<const v1::Host*>& hosts, bool counts_processes) {
  std::vector<std::string> names;
  uint64_t processes = 0;
  uint64_t events = 0;
  uint64_t dropped = 0;
  uint64_t samples = 0;
  const v1::HostClock* widest = &hosts[0]->clock();
  for (const v1::Host* host : hosts) {
    names.push_back(host->name());
    if (HasClockBound(host->clock()) && host->clock().error_bound_ns() > widest->error_bound_ns()) {
      widest = &host->clock();
    }
    for (const v1::Process& process : host->processes()) {
      ++processes;
      events += process.events();
      dropped += process.dropped();
      samples += process.samples();
    }
  }
  return {BriefHosts(std::move(names)),
          counts_processes ? Plural(processes, "process", "processes") : "",
          hosts[0]->status(),
          FormatCount(events),
          FormatCount(dropped),
          FormatCount(samples),
          ClockCell(*widest)};
}

}  // namespace

void PrintOutcomes(const v1::Manifest& manifest) {
  std::vector<OutcomeRow> rows = {
      {"HOST", "PROCESS", "STATUS", "EVENTS", "DROPPED", "SAMPLES", "CLOCK"}};
  if (manifest.hosts_size() > kMostHostsInTable) {
    std::map<int, std::vector<const v1::Host*>> by_status;
    for (const v1::Host& host : manifest.hosts()) {
      by_status[StatusSeverity(host.status())].push_back(&host);
    }
    for (const auto& [severity, hosts] : by_status) {
      rows.push_back(RowOfHosts(hosts, /*counts_processes=*/true));
    }
  } else {
    for (const v1::Host& host : manifest.hosts()) {
      rows.push_back(RowOfHosts({&host}, /*counts_processes=*/false));
      std::vector<const v1::Process*> processes(host.processes().pointer_begin(),
                                                host.processes().pointer_end());
      std::stable_sort(processes.begin(), processes.end(), PrecedesByRank);
      for (const v1::Process* process : processes) {
        rows.push_back({"", ProcessLabel(*process), process->status(),
                        FormatCount(process->events()), FormatCount(process->dropped()),
                        FormatCount(process->samples())});
      }
    }
  }
  PrintTable(rows, "lllrrrl");
}

}  // namespace planetrace
