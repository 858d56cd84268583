#include "client/tables/table_set.h"

#include <deque>
#include <map>

#include "client/scan/scan.h"
#include "proto/base/status.h"

namespace planetrace::tables {
namespace {

// What a daemon's summary says of each process of its host.
class HostSummaries {
 public:
  explicit HostSummaries(HostSession& host) {
    absl::StatusOr<std::unique_ptr<report::Profile>> scanned = report::Scan(host);
    if (!scanned.ok()) host.Warn(MessageOf(scanned.status()));
    profile_ = scanned.ok() ? *std::move(scanned) : std::make_unique<report::Profile>();
    // A profile has no ids of processes. Those that are alike in these two keep their order.
    std::map<std::pair<int, int>, std::deque<const report::ProcessProfile*>> alike;
    for (const report::ProcessProfile& process : profile_->processes) {
      alike[{process.pid, process.rank}].push_back(&process);
    }
    for (const v1::Process& record : host.record().processes()) {
      auto& candidates = alike[{record.pid(), record.rank()}];
      if (candidates.empty()) continue;
      by_id_[record.id()] = candidates.front();
      candidates.pop_front();
    }
  }

  ProcessOutline OutlineOf(const v1::Process& record) {
    return {record, by_id_[record.id()], profile_->names};
  }

 private:
  std::unique_ptr<report::Profile> profile_;
  std::map<uint32_t, const report::ProcessProfile*> by_id_;
};

}  // namespace

TableSet::TableSet(Channel& channel)
    : events_(channel),
      samples_(channel),
      steps_(channel),
      collectives_(channel),
      counters_(channel),
      processes_(channel) {}

void TableSet::Convert(HostSession& host, std::span<const v1::Process> processes,
                       const std::set<std::string>& names) {
  analysis::Names event_names;
  std::optional<HostSummaries> summaries;
  for (const v1::Process& record : processes) {
    if (!host.HasOnlySummaryOf(record.id())) {
      AddProcess(host, ProcessOutline(host, record, event_names), names);
    } else {
      if (!summaries) summaries.emplace(host);
      AddProcess(host, summaries->OutlineOf(record), names);
    }
  }
  for (Table* table : all()) table->Flush();
}

void TableSet::AddProcess(HostSession& host, const ProcessOutline& process,
                          const std::set<std::string>& names) {
  const auto is_wanted = [&](const Table& table) { return names.contains(table.name()); };
  for (ProcessTable* table : all()) table->BeginProcess(host, process);
  // A download that broke off may have left some chunks of a process that has only a summary.
  if (!host.HasOnlySummaryOf(process.record().id()) &&
      (is_wanted(events_) || is_wanted(samples_) || is_wanted(counters_))) {
    host.ForEachChunk(process.record().id(), [&](const Chunk& chunk) {
      if (is_wanted(events_)) events_.AddChunk(chunk);
      if (is_wanted(samples_)) samples_.AddChunk(chunk);
      if (is_wanted(counters_)) counters_.AddChunk(chunk);
    });
  }
  if (is_wanted(steps_)) steps_.AddRows();
  if (is_wanted(collectives_)) collectives_.AddRows();
  if (is_wanted(processes_)) processes_.AddRows();
}

}  // namespace planetrace::tables
