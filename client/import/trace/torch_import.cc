#include "client/import/trace/torch_import.h"

#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/import/trace/torch_join.h"
#include "client/import/trace/trace_stager.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/stream/progress.h"

namespace planetrace {
namespace {

// Any further documents in a file are read as part of the last.
constexpr size_t kMaxTracesInFile = 4096;
// XLA writes no more events than this as JSON, and says nothing of the rest.
constexpr uint64_t kMaxXlaJsonEvents = 1'000'000;

std::string DescribeCut(const StagedTrace& trace) {
  if (!trace.damage.empty()) return trace.damage;
  return absl::StrCat(trace.path.string(), " is cut short after ",
                      Plural(trace.faults.size, "byte"));
}

absl::Status NoEventsError(const InputFile& input, const TraceFaults& faults) {
  RETURN_IF_ERROR(input.damage());
  const std::string start = input.path().string() + " seems to be a JSON trace, but it is ";
  if (!faults.first.empty() && (faults.has_event_list || faults.has_invalid_json)) {
    return absl::DataLossError(start + "damaged " + faults.first);
  }
  if (faults.is_cut) {
    return absl::DataLossError(
        absl::StrCat(start, "cut short after ", Plural(faults.size, "byte")));
  }
  if (faults.has_event_list) {
    return absl::DataLossError(input.path().string() + " is a JSON trace with no usable events");
  }
  return absl::NotFoundError(ForeignFileError(input.path(), "JSON with no trace events").message());
}

int64_t StartOf(const TraceWindow& window) {
  return window.trace->base_ns +
         (window.time_ns.empty() ? window.trace->origin_ns : window.time_ns.min);
}

int64_t StopOf(const TraceWindow& window) {
  return window.trace->base_ns +
         (window.time_ns.empty() ? window.trace->origin_ns : window.time_ns.max);
}

// Some versions write the base time last, where a cut loses it. It changes four times a year, so a
// trace with like times has the same one.
void RestoreLostBaseTimes(const std::vector<TraceWindow>& windows) {
  for (const TraceWindow& cut : windows) {
    StagedTrace& trace = *cut.trace;
    if (!trace.faults.is_cut || trace.base_ns != 0) continue;
    for (const TraceWindow& other : windows) {
      if (trace.base_ns == 0 &&
          std::abs(other.trace->origin_ns - trace.origin_ns) < kMaxTraceSpanNs) {
        trace.base_ns = other.trace->base_ns;
      }
    }
  }
}

std::string FolderPatternOf(const TraceWindow& window) {
  std::string folder = window.trace->path.parent_path();
  std::erase_if(folder, absl::ascii_isdigit);
  return folder;
}

// In a container, each run of a job has the same pids. But its steps and ids start over, and its
// traces usually go to another folder. A second profiler in one process starts only the steps over.
bool Continues(const std::vector<TraceWindow>& earlier, const TraceWindow& next) {
  const TraceWindow& last = earlier.back();
  // A window's last GPU work can end just after the next window has begun.
  const int64_t slack_ns = (StopOf(last) - StartOf(last)) / 100;
  if (StartOf(next) < StopOf(last) - slack_ns || StartOf(next) <= StartOf(last) ||
      StopOf(next) - kMaxTraceSpanNs > StartOf(earlier[0])) {
    return false;
  }
  if (next.steps.Follows(last.steps)) return true;
  const bool steps_start_over = !last.steps.empty() && !next.steps.empty();
  const bool ids_go_on = next.correlations.Follows(last.correlations) ||
                         next.sequence_numbers.Follows(last.sequence_numbers);
  return (!steps_start_over || ids_go_on) && FolderPatternOf(last) == FolderPatternOf(next);
}

void AccountForLosses(const TraceWindow& window, ImportedHost& output) {
  const StagedTrace& trace = *window.trace;
  const std::string file = ValidUtf8(trace.path.string());
  v1::Process& process = output.process();
  if (trace.faults.is_cut || !trace.damage.empty()) {
    Degrade(process, kPartial, ValidUtf8(DescribeCut(trace)) + ", and what followed is lost");
  }
  if (window.is_from_xla && window.events == kMaxXlaJsonEvents) {
    Degrade(process, kPartial,
            "XLA's JSON holds only the first million events: name the .xplane.pb file instead");
  }
  if (!window.is_first_in_trace) return;
  for (const std::string& note : trace.notes) AddNote(output.host(), note);
  if (!trace.shortfalls.empty()) output.AddExportedShortfall(trace.shortfalls);
  const auto drop = [&](uint64_t count, absl::string_view why) {
    process.set_dropped(process.dropped() + count);
    if (count > 0) Degrade(process, kPartial, absl::StrCat(Plural(count, "event"), why));
  };
  const std::string where =
      trace.faults.first.empty()
          ? ""
          : absl::StrCat(" (damaged ", absl::StripSuffix(trace.faults.first, "."), ")");
  drop(trace.broken_events, absl::StrCat(" of ", file, " could not be read", where));
  drop(trace.untimed_events, " of its trace had no usable time or device");
  drop(trace.excess_events, " of its trace lay past the limits on pids, threads and open events");
  if (trace.faults.stray_bytes > 0) {
    Degrade(process, kPartial,
            absl::StrCat(file, " has ", Plural(trace.faults.stray_bytes, "byte"),
                         " of damage among its events", trace.broken_events > 0 ? "" : where));
  }
  for (const auto& [name, count] : trace.counts) (*process.mutable_counts())[name] += count;
  if (trace.events_with_lost_arguments > 0) {
    (*process.mutable_counts())["events with unreadable arguments"] +=
        trace.events_with_lost_arguments;
    AddNote(output.host(), absl::StrCat("arguments that are not valid JSON are left out of ",
                                        Plural(trace.events_with_lost_arguments, "event")));
  }
  if (trace.faults.skipped_metadata && !trace.faults.is_cut) {
    AddNote(output.host(), "some of its trace's metadata is not valid JSON, and is passed over");
  }
}

// Kineto lists every card of the machine, used or not.
void DescribeUsedDevices(const std::vector<TraceWindow>& windows, ImportedHost& output) {
  std::set<int64_t> described;
  for (const TraceWindow& window : windows) {
    for (const PlacedGroup& placed : window.groups) {
      const auto found = window.trace->device_descriptions.find(placed.plane_id);
      if (!placed.is_on_device || found == window.trace->device_descriptions.end() ||
          !described.insert(placed.plane_id).second) {
        continue;
      }
      ChunkBuilder& plane = output.PlaneOf(placed.plane_name, placed.plane_id);
      for (const Stat& stat : found->second.plane_stats) {
        plane.AddPlaneStat(found->second.Resolve(stat));
      }
    }
  }
}

// Each process is a host of its own, even where ranks shared a machine.
std::string HostNameOf(const TraceWindow& window) {
  const StagedTrace& trace = *window.trace;
  std::string name = trace.host_name.empty() ? ProfileStem(trace.path) : trace.host_name;
  if (window.rank != kNoRank && (window.shares_trace || !trace.host_name.empty())) {
    absl::StrAppend(&name, "-rank", window.rank);
  }
  if (window.shares_trace && window.pid != 0 && (window.rank == kNoRank || window.is_worker)) {
    absl::StrAppend(&name, "-pid", window.pid);
  }
  return name;
}

JobClues CluesOf(const TraceWindow& window) {
  const StagedTrace& trace = *window.trace;
  const auto value_only = [](std::string* text, const auto& entry) { *text += entry.second; };
  return {.is_worker = window.is_worker,
          .job_name = window.is_from_xla ? kXlaJobName
                                         : absl::StrJoin(trace.job_variables, "-", value_only),
          .process_groups = trace.process_groups,
          .steps = absl::StrCat(window.steps.min, "-", window.steps.max),
          .machine = trace.host_name,
          .path = trace.path};
}

}  // namespace

absl::StatusOr<std::vector<TraceWindow>> StageTraceFile(InputFile& input) {
  std::vector<std::shared_ptr<StagedTrace>> traces;
  std::unique_ptr<TraceStager> stager;
  const auto finish_trace = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(StagedTrace trace, std::move(*std::exchange(stager, nullptr)).Finish());
    trace.path = input.path();
    traces.push_back(std::make_shared<StagedTrace>(std::move(trace)));
    return absl::OkStatus();
  };
  const auto take = [&](const JsonRecord& record) -> absl::Status {
    if (record.section == TraceSection::kNextTrace && stager != nullptr && stager->has_events() &&
        traces.size() + 1 < kMaxTracesInFile) {
      RETURN_IF_ERROR(finish_trace());
    }
    if (stager == nullptr) {
      ASSIGN_OR_RETURN(ImportedHost scratch, ImportedHost::Create());
      stager = std::make_unique<TraceStager>(std::move(scratch));
    }
    return stager->Add(record);
  };
  ASSIGN_OR_RETURN(const TraceFaults faults, ReadTraceJson(input, take));
  if (stager != nullptr && stager->has_events()) {
    RETURN_IF_ERROR(finish_trace());
  } else if (stager != nullptr && !traces.empty()) {
    traces.back()->broken_events += stager->lost_events();
  }
  if (traces.empty()) return NoEventsError(input, faults);
  traces.back()->faults = faults;
  traces.back()->damage = MessageOf(input.damage());

  std::vector<TraceWindow> windows;
  for (const std::shared_ptr<StagedTrace>& trace : traces) {
    for (TraceWindow& window : FindTraceProcesses(trace)) {
      window.shares_trace = window.shares_trace || traces.size() > 1;
      windows.push_back(std::move(window));
    }
  }
  return windows;
}

std::vector<std::vector<TraceWindow>> GroupWindowsByProcess(std::vector<TraceWindow> windows) {
  RestoreLostBaseTimes(windows);
  TakeRanksFromNames(windows);
  std::stable_sort(windows.begin(), windows.end(),
                   [](const auto& a, const auto& b) { return StartOf(a) < StartOf(b); });
  std::vector<std::vector<TraceWindow>> processes;
  std::map<std::string, std::vector<size_t>> alike;
  for (TraceWindow& window : windows) {
    const StagedTrace& trace = *window.trace;
    std::vector<size_t>& candidates =
        alike[absl::StrCat(window.pid, " ", window.rank, " ", trace.world_size, " ",
                           trace.host_name, " ", CluesOf(window).job_name)];
    const auto found = std::find_if(candidates.begin(), candidates.end(), [&](size_t index) {
      return Continues(processes[index], window);
    });
    if (found != candidates.end()) {
      processes[*found].push_back(std::move(window));
      continue;
    }
    // With neither a pid nor a rank, nothing says that two windows are of one process.
    if (window.pid != 0 || window.rank != kNoRank) candidates.push_back(processes.size());
    processes.emplace_back().push_back(std::move(window));
  }
  return processes;
}

absl::StatusOr<ImportedHost> ConvertWindows(const std::vector<TraceWindow>& windows) {
  ASSIGN_OR_RETURN(ImportedHost output, ImportedHost::Create());
  const TraceWindow& first = windows[0];
  v1::Process& process = output.process();
  process.set_pid(first.pid);
  process.set_command(first.command);
  process.set_rank(first.rank);
  if (first.has_rank_from_name) (*process.mutable_counts())[kRankFromNameCount] = 1;
  process.set_world_size(first.trace->world_size);
  output.clues() = CluesOf(first);
  DescribeUsedDevices(windows, output);

  uint64_t next_correlation = 0;
  for (const TraceWindow& window : windows) {
    // Readers join a kernel to its launch by this id, so a later window must not use it again.
    const auto lowest = static_cast<uint64_t>(window.correlations.min);
    const uint64_t offset = lowest < next_correlation ? next_correlation - lowest : 0;
    if (!window.correlations.empty()) {
      next_correlation = static_cast<uint64_t>(window.correlations.max) + offset + 1;
    }
    const uint64_t bytes = window.trace->faults.size;
    Progress progress("Converting " + window.trace->path.string(), bytes);
    const auto advance = [&](uint64_t events) {
      progress.Advance(events * bytes / std::max<uint64_t>(window.events, 1));
    };
    RETURN_IF_ERROR(JoinTorchEvents(window, offset, advance, output));
    AccountForLosses(window, output);
    if (&window == &first) continue;
    (*process.mutable_counts())[kUnrecordedNsCount] +=
        std::max<int64_t>(StartOf(window) - StopOf(*(&window - 1)), 0);
  }
  RETURN_IF_ERROR(output.Close(HostNameOf(first)));
  return output;
}

}  // namespace planetrace
