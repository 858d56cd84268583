#include "client/scan/scan.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/scan/batches.h"
#include "client/scan/endings.h"
#include "client/scan/gpu_time.h"
#include "client/scan/jobs.h"
#include "client/scan/matching.h"
#include "client/scan/own_cost_stretch.h"
#include "client/scan/scan_notes.h"
#include "client/scan/selected_processes.h"
#include "client/scan/summaries.h"
#include "client/session/import_marks.h"
#include "proto/base/cores.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/scan/memory_use.h"
#include "proto/scan/scanner.h"

namespace planetrace::report {
namespace {

// Where the scan's one timeline lies in a session that may be longer.
struct Timeline {
  absl::Duration skipped;  // What comes before it.
  Interval selected;

  // A time from the session's origin, on this timeline or at its nearer end.
  int64_t ToPs(absl::Duration time) const {
    return std::clamp(absl::ToInt64Nanoseconds(time - skipped), -kTimelineNs, kTimelineNs) * 1000;
  }
};

// Warns if the selected time does not fit.
Timeline ChooseTimeline(Session& session, const Selection& selection) {
  // A kernel is charged to its launch, which may come before the selected time.
  constexpr absl::Duration kLeadIn = absl::Hours(1);
  const absl::Duration longest = absl::Nanoseconds(kTimelineNs);
  const absl::Duration length = session.Length();
  const absl::Duration from = selection.from.value_or(absl::ZeroDuration());
  const absl::Duration to = selection.to.value_or(absl::InfiniteDuration());
  Timeline timeline;
  if (length > longest && from > kLeadIn) timeline.skipped = std::min(from, length) - kLeadIn;
  timeline.selected = {timeline.ToPs(from), timeline.ToPs(to)};
  if (const absl::Duration end = timeline.skipped + longest; std::min(to, length) > end) {
    const std::string rest = absl::FormatDuration(end);
    session.Warn(absl::StrCat("one timeline holds ", kTimelineNs / kDayNs, " days and ",
                              session.name(), " lasts ", absl::FormatDuration(length),
                              ", so all after ", rest, " is left out: report --from ", rest,
                              " reads on"));
  }
  return timeline;
}

// Takes the pauses between a profiler's windows out of the training time, unless its steps have
// shown them already, as PyTorch's ProfilerSteps do. The importer gives only the sum of the pauses,
// so that can be used only if all of the process is selected.
void LeaveOutPauses(const v1::Process& record, const Selection& selection,
                    ProcessProfile& process) {
  const auto count = record.counts().find(kUnrecordedNsCount);
  if (count == record.counts().end() || selection.from || selection.to || process.events == 0)
    return;
  const auto seen_ns = static_cast<uint64_t>(std::max<int64_t>(process.seen.ps(), 0) / 1000);
  process.unrecorded_ps = static_cast<int64_t>(std::min(count->second, seen_ns)) * 1000;
  TimeUse& use = process.in_training;
  int64_t busy_ps = use.loader_ps;
  for (const GpuTimes& gpu : use.gpus) busy_ps = std::max(busy_ps, gpu.busy_ps);
  if (use.wall_ps == process.training.ps() && use.wall_ps - process.unrecorded_ps >= busy_ps) {
    use.wall_ps -= process.unrecorded_ps;
  }
}

// 0 unless some of the selected time comes from the history.
int64_t HistoryUntilPs(const Session& session, int host, const Timeline& timeline) {
  const int64_t until_ns = session.HistoryUntilNs(host);
  if (until_ns == 0) return 0;
  const int64_t until_ps =
      timeline.ToPs(absl::Nanoseconds(until_ns) - absl::Nanoseconds(session.origin_ns()));
  return until_ps > timeline.selected.start_ps ? until_ps : 0;
}

// The faults and the cards' counters, which belong to no process. The faults of cgroups are met
// while their processes are read.
void ScanHosts(Scanner& scanner, Summaries& summaries, const std::vector<SelectedProcess>& chosen,
               Profile& profile) {
  absl::flat_hash_set<int> scanned;
  std::vector<std::vector<MemorySeries>> cards(profile.hosts.size());
  for (size_t i = 0; i < chosen.size(); ++i) {
    const ProcessProfile& process = profile.processes[i];
    if (chosen[i].id == 0 || process.is_imported || !scanned.insert(process.host).second) continue;
    cards[process.host] = scanner.ScanHost(chosen[i].host, process.host);
    if (const SummaryReader* summary = summaries.OfHost(chosen[i].host))
      cards[process.host] = summary->ReadCards();
  }
  ShareOutCardMemory(cards, profile);
  if (profile.faults.overflowed()) {
    profile.notes.emplace_back("There are too many kinds of fault to list: --host chooses fewer.");
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Profile>> Scan(Session& session, const Selection& selection) {
  return Scan(session, selection, {.threads = static_cast<size_t>(UsableCores())});
}

absl::StatusOr<std::unique_ptr<Profile>> Scan(Session& session, const Selection& selection,
                                              const Parallelism& parallelism) {
  RETURN_IF_ERROR(CheckHosts(session, selection));
  auto profile = std::make_unique<Profile>();
  profile->name = session.name();
  std::vector<SelectedProcess> chosen = SelectProcesses(session, selection, *profile);
  if (chosen.empty() && !selection.ranks.empty()) {
    return absl::NotFoundError(absl::StrCat("no process of ", session.name(), " has such a rank"));
  }

  const Timeline timeline = ChooseTimeline(session, selection);
  const Interval& selected = timeline.selected;
  profile->skipped_ns = absl::ToInt64Nanoseconds(timeline.skipped);
  Summaries summaries(session, *profile);
  const size_t summed_up = std::ranges::count_if(chosen, [&](const SelectedProcess& entry) {
    return summaries.StandsFor(entry.host, entry.id);
  });
  if (summed_up > 0 && (selection.from || selection.to)) {
    return absl::FailedPreconditionError(
        absl::StrCat("--from and --to cannot cut a summary. ", session.SummaryNote()));
  }
  // Those with events must be cut as the summaries are, to be compared with them.
  const std::optional<size_t> kept_by_daemons = summed_up > 0 ? summaries.max_kept() : std::nullopt;
  const size_t max_kept = selection.max_kept.value_or(kept_by_daemons.value_or(MaxKeptOfEach(
      std::ranges::count_if(chosen, [](auto& entry) { return MayStep(*entry.record); }))));
  const Scanner::Options options{.selected = selected,
                                 .idle_threads = selection.idle_threads,
                                 .max_kept = max_kept,
                                 .max_rows = MaxKeptOfEach(chosen.size() - summed_up),
                                 .keeps_latest = kept_by_daemons.has_value()};
  std::vector<ProcessSource> sources;
  sources.reserve(chosen.size());
  profile->processes.reserve(chosen.size());
  for (SelectedProcess& entry : chosen) {
    ProcessProfile& process = profile->processes.emplace_back(std::move(entry.profile));
    process.is_imported = session.host(entry.host).clock().method() == kRecordedClock;
    process.is_summary = summaries.StandsFor(entry.host, entry.id);
    process.history_until_ps = HistoryUntilPs(session, entry.host, timeline);
    sources.push_back({entry.host, entry.record});
  }
  ReadInBatches(session, summaries, sources, options, parallelism, *profile);

  int64_t end_ps = timeline.ToPs(absl::Nanoseconds(session.manifest().stop_ns()) -
                                 absl::Nanoseconds(session.origin_ns()));
  std::vector<const v1::Process*> records;
  std::map<int, int> hosts_with_endings;  // From the session's index to the profile's.
  for (size_t i = 0; i < chosen.size(); ++i) {
    const SelectedProcess& entry = chosen[i];
    ProcessProfile& process = profile->processes[i];
    end_ps = std::max(end_ps, process.seen.end_ps);
    LeaveOutPauses(*entry.record, selection, process);
    NoteEnding(session, entry.host, *entry.record, *profile, selected, process);
    if (process.ending) hosts_with_endings[entry.host] = process.host;
    records.push_back(entry.record);
  }
  for (const auto& [index, host] : hosts_with_endings) {
    NoteFaultsBeforeFailures(session, index, host, *profile);
  }
  if (selection.from && selected.start_ps >= end_ps) {
    return absl::OutOfRangeError(absl::StrCat("--from is past the end of ", session.name(),
                                              ", which lasts ",
                                              FormatNanoseconds(profile->SinceOriginNs(end_ps))));
  }
  profile->window = {selected.start_ps, std::clamp(end_ps, selected.start_ps, selected.end_ps)};
  Scanner scanner(session, options, *profile);
  ScanHosts(scanner, summaries, chosen, *profile);
  profile->missing = session.Shortfalls();
  NoteWhatWasScanned(session, options, *profile);
  AssignJobs(records, UnselectedProcesses(session, chosen), *profile);
  ChooseCountedGpus(*profile);
  NoteIdleEnds(*profile);
  LineUpProcesses(*profile);
  SettleOwnCost(*profile);
  return profile;
}

}  // namespace planetrace::report
