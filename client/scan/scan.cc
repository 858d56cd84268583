#include "client/scan/scan.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "client/scan/batches.h"
#include "client/scan/endings.h"
#include "client/scan/gpu_time.h"
#include "client/scan/jobs.h"
#include "client/scan/matching.h"
#include "client/scan/own_cost_stretch.h"
#include "client/scan/summaries.h"
#include "client/session/import_marks.h"
#include "proto/base/cores.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/scan/memory_use.h"
#include "proto/scan/scanner.h"

namespace planetrace::report {
namespace {

struct SelectedProcess {
  int host = 0;
  uint32_t id = 0;  // 0 is the host itself.
  const v1::Process* record = &v1::Process::default_instance();
  ProcessProfile profile;
};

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

bool HasRank(const Selection& selection, int rank) {
  return selection.ranks.empty() ||
         std::any_of(selection.ranks.begin(), selection.ranks.end(),
                     [&](auto& range) { return range.first <= rank && rank <= range.second; });
}

bool IsNameOf(const std::string& name, const v1::Host& host) {
  return name == host.name() || name == host.address();
}

absl::Status CheckHosts(const Session& session, const Selection& selection) {
  const auto& hosts = session.manifest().hosts();
  for (const std::string& name : selection.hosts) {
    if (std::any_of(hosts.begin(), hosts.end(), [&](auto& host) { return IsNameOf(name, host); })) {
      continue;
    }
    constexpr int kMaxListed = 8;
    std::vector<std::string> known;
    for (int i = 0; i < std::min(hosts.size(), kMaxListed); ++i) known.push_back(hosts[i].name());
    if (hosts.size() > kMaxListed) known.emplace_back("...");
    return absl::NotFoundError(absl::StrCat(session.name(), " has no host '", name, "': it has ",
                                            absl::StrJoin(known, ", ")));
  }
  return absl::OkStatus();
}

// A profile of another tool can have events that belong to no process.
bool HasEventsOfItsOwn(const Session& session, int host) {
  const std::vector<FrameLocation>& frames = session.stream(host).frames;
  return session.host(host).processes().empty() &&
         std::any_of(frames.begin(), frames.end(), [](auto& f) { return f.header.rows() > 0; });
}

std::vector<SelectedProcess> SelectProcesses(const Session& session, const Selection& selection,
                                             Profile& profile) {
  std::vector<SelectedProcess> chosen;
  for (int i = 0; i < session.host_count(); ++i) {
    const v1::Host& host = session.host(i);
    if (!selection.hosts.empty() &&
        std::none_of(selection.hosts.begin(), selection.hosts.end(),
                     [&](auto& name) { return IsNameOf(name, host); })) {
      continue;
    }
    const size_t before = chosen.size();
    const auto index = static_cast<int>(profile.hosts.size());
    for (const v1::Process& process : host.processes()) {
      if (!HasRank(selection, process.rank())) continue;
      const std::string label = process.rank() == kNoRank
                                    ? absl::StrCat(host.name(), " pid ", process.pid())
                                    : absl::StrCat("rank ", process.rank());
      chosen.push_back({i,
                        process.id(),
                        &process,
                        {.host = index,
                         .pid = process.pid(),
                         .rank = process.rank(),
                         .role = process.role(),
                         .no_agent = process.no_agent(),
                         .label = label,
                         .status = process.status(),
                         .dropped = process.dropped()}});
    }
    if (selection.ranks.empty() && HasEventsOfItsOwn(session, i)) {
      chosen.push_back(
          {.host = i, .profile = {.host = index, .label = host.name(), .status = host.status()}});
    }
    if (selection.ranks.empty() || chosen.size() > before) {
      profile.hosts.push_back(
          {host.name(), host.status(), host.reason(), host.clock().error_bound_ns()});
    }
  }
  std::stable_sort(
      chosen.begin(), chosen.end(), [](const SelectedProcess& a, const SelectedProcess& b) {
        return static_cast<unsigned>(a.profile.rank) < static_cast<unsigned>(b.profile.rank);
      });
  return chosen;
}

std::vector<const v1::Process*> UnselectedProcesses(const Session& session,
                                                    const std::vector<SelectedProcess>& chosen) {
  absl::flat_hash_set<const v1::Process*> selected;
  for (const SelectedProcess& entry : chosen) selected.insert(entry.record);
  std::vector<const v1::Process*> others;
  for (const v1::Host& host : session.manifest().hosts()) {
    for (const v1::Process& process : host.processes()) {
      if (!selected.contains(&process)) others.push_back(&process);
    }
  }
  return others;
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

void NoteTrainingTime(Profile& profile) {
  constexpr int64_t kPartWorthANote = 10;
  int64_t longest_ps = 0;
  bool skips_first_step = false;
  for (const ProcessProfile& process : profile.processes) {
    longest_ps = std::max(longest_ps, process.in_training.wall_ps);
    skips_first_step = skips_first_step || process.first_step_is_start_up;
  }
  const int64_t window_ps = profile.window.ps();
  if (longest_ps == 0 || window_ps - longest_ps < window_ps / kPartWorthANote) return;
  profile.notes.push_back(
      absl::StrCat("Shares are of training time, which is ", FormatNanoseconds(ToNs(longest_ps)),
                   " of the ", FormatNanoseconds(ToNs(window_ps)),
                   ". The rest is before the first step, after the last, or "
                   "not recorded.",
                   skips_first_step ? " A slow first step counts as start-up." : ""));
}

void NoteIdleEnds(Profile& profile) {
  const auto has_idle_ends = [&](const ProcessProfile& process) {
    const int64_t recorded_ps =
        profile.window.OverlapPs(process.history_until_ps, profile.window.end_ps);
    return !process.is_imported && process.in_training.gpu_wall_ps() == 0 &&
           std::any_of(process.gpus.begin(), process.gpus.end(), [&](const GpuUse& gpu) {
             return gpu.is_counted && gpu.busy.ps() > 0 && gpu.active.ps() < recorded_ps / 4 * 3;
           });
  };
  if (std::none_of(profile.processes.begin(), profile.processes.end(), has_idle_ends)) return;
  profile.notes.emplace_back(
      "Without steps, idle time before a GPU's first work and after its last may be start-up or "
      "shutdown, so it makes no finding.");
}

// 0 unless some of the selected time comes from the history.
int64_t HistoryUntilPs(const Session& session, int host, const Timeline& timeline) {
  const int64_t until_ns = session.HistoryUntilNs(host);
  if (until_ns == 0) return 0;
  const int64_t until_ps =
      timeline.ToPs(absl::Nanoseconds(until_ns) - absl::Nanoseconds(session.origin_ns()));
  return until_ps > timeline.selected.start_ps ? until_ps : 0;
}

void NoteHistory(Profile& profile) {
  // The hosts' clocks are fitted anew after the window is set, so its end may differ by a little.
  constexpr int64_t kClockSlackPs = 10'000'000'000;
  int64_t earliest_ps = INT64_MAX;
  int64_t latest_ps = 0;
  for (const ProcessProfile& process : profile.processes) {
    earliest_ps = std::min(earliest_ps, process.history_until_ps);
    latest_ps = std::max(latest_ps, process.history_until_ps);
  }
  if (latest_ps == 0) return;
  profile.is_all_history = earliest_ps > 0 && earliest_ps + kClockSlackPs >= profile.window.end_ps;
  if (profile.is_all_history) {
    profile.notes.emplace_back(
        "All of this comes from the history, which has no kernels, NVTX, operators or Python "
        "calls.");
    return;
  }
  profile.notes.push_back(
      absl::StrCat(earliest_ps == latest_ps ? "The first " : "On some hosts, up to the first ",
                   FormatNanoseconds(profile.SinceOriginNs(latest_ps)),
                   " come from the history, which has no kernels, NVTX, operators or Python calls. "
                   "Those, and GPU time, count only from there on."));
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

void NoteWhatIsListed(const Scanner::Options& options, Profile& profile) {
  const auto any = [&](auto test) { return std::ranges::any_of(profile.processes, test); };
  const std::string count = FormatCount(options.max_kept);
  if (any([](auto& process) { return process.has_more_steps || process.has_more_collectives; })) {
    profile.notes.push_back(absl::StrCat(
        "Only the first ", count, " steps and collectives of each process are compared",
        options.keeps_latest ? "." : ": --from chooses later ones."));
  } else if (options.keeps_latest && any([](auto& process) {
               return process.step_times.count() > std::ssize(process.steps);
             })) {
    profile.notes.push_back(
        absl::StrCat("Only the last ", count, " steps of each process are compared, at most."));
  }
  if (any([](auto& process) { return process.folding.has_value(); })) {
    profile.notes.push_back(absl::StrCat("Of each process, at most the last ", count,
                                         " collectives are listed. Of earlier steps, only the "
                                         "time that it waited in each is kept."));
  }
}

void NoteLimits(Profile& profile) {
  const auto trees = profile.trees();
  const auto any_tree = [&](bool (Tree::*test)() const) {
    return std::any_of(trees.begin(), trees.end(), [&](Tree* tree) { return (tree->*test)(); });
  };
  if (profile.names.overflowed()) {
    profile.notes.emplace_back(
        "There are too many distinct names to keep: the later ones count as (other names).");
  }
  if (any_tree(&Tree::overflowed)) {
    profile.notes.push_back(absl::StrCat("A tree is full at ", FormatCount(Tree::kMaxNodes),
                                         " paths: later ones count as their parent's self time."));
  }
  if (profile.samples.overflowed()) {
    profile.notes.emplace_back(
        "There are too many distinct stacks to keep: later frames count as their caller's self "
        "time.");
  }
  if (any_tree(&Tree::is_coarse)) {
    profile.notes.emplace_back("There are so many rows that some percentiles are rough.");
  }
  if (std::any_of(profile.processes.begin(), profile.processes.end(),
                  [](const ProcessProfile& process) { return process.runs_ahead_of_gpu; })) {
    profile.notes.emplace_back(
        "The host runs ahead of the GPU, so each step lasts until its GPU work ends.");
  }
  if (profile.hosts.size() > 1 &&
      std::any_of(profile.hosts.begin(), profile.hosts.end(), [](const HostProfile& host) {
        return host.clock_bound_ns == kUnknownBound && host.status != kFailed;
      })) {
    profile.notes.emplace_back(
        "Some hosts are aligned by their recorded start times: no clock bound is known.");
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
  NoteWhatIsListed(options, *profile);
  const std::string clock_note = session.ClockNote();  // NoteLimits has its own.
  for (std::string& note : session.ImportNotes()) {
    if (note != clock_note) profile->notes.push_back(std::move(note));
  }
  NoteHistory(*profile);
  NoteLimits(*profile);
  NoteTrainingTime(*profile);
  AssignJobs(records, UnselectedProcesses(session, chosen), *profile);
  ChooseCountedGpus(*profile);
  NoteIdleEnds(*profile);
  LineUpProcesses(*profile);
  SettleOwnCost(*profile);
  return profile;
}

}  // namespace planetrace::report
