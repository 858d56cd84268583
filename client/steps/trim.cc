#include "client/steps/trim.h"

#include <fcntl.h>

#include <optional>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "proto/base/exit_text.h"
#include "proto/base/status.h"
#include "proto/clock/common_clock.h"
#include "proto/xplane/chunk_cutter.h"
#include "proto/xplane/frame.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/training_stats.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// The smallest range that holds all that was added to it, of times or of ids.
struct Range {
  int64_t first = INT64_MAX;
  int64_t last = INT64_MIN;

  void Add(Range other) { *this = {std::min(first, other.first), std::max(last, other.last)}; }
  bool Holds(int64_t value) const { return first <= value && value <= last; }
  // An event that only touches it does not count, such as the step before the first.
  bool Overlaps(Range event) const {
    return event.first == event.last ? Holds(event.first)
                                     : event.first < last && event.last > first;
  }
  auto operator<=>(const Range&) const = default;  // NOLINT(modernize-use-nullptr): there is no 0.
};

Range TimeOf(const Run& run, const Row& row) {
  return {run.line.timestamp_ns + row.start_ps / 1000, run.line.timestamp_ns + row.end_ps() / 1000};
}

Range TimeOf(const StepList& list) {
  Range time;
  for (const RecordedStep& step : list.steps) time.Add({step.start_ns, step.end_ns});
  return time;
}

// Trims the chunks of one process. All of them go to Preview first, and then to Trim.
class ProcessTrimmer {
 public:
  // `list` is null for a process that has no steps of its own.
  ProcessTrimmer(Range window, const StepList* list) : window_(window), list_(list) {
    if (list == nullptr) return;
    for (const RecordedStep& step : list->steps) {
      has_event_[{step.start_ns, step.end_ns}] = false;
      numbers_.insert(step.number);
      lines_[step.thread];
    }
  }

  bool NeedsPreview(const v1::FrameHeader& header) const {
    return list_ != nullptr && header.events() > 0 &&
           window_.Overlaps({header.start_ns(), header.end_ns()});
  }
  bool MayKeep(const v1::FrameHeader& header) const {
    return header.end_ns() >= window_.first &&
           (header.start_ns() <= window_.last || (list_ != nullptr && header.events() > 0));
  }

  void Preview(const Chunk& chunk) {
    if (analysis::IsDevicePlaneName(chunk.plane_name)) return;
    for (const Run& run : chunk.runs) {
      const auto line = lines_.find(analysis::ThreadKeyOf(chunk, run.line));
      if (line != lines_.end()) line->second = run.line;
      for (const Row& row : run.rows) {
        const Range time = TimeOf(run, row);
        if (IsChosenStep(chunk, row, time)) has_event_[time] = true;
        if (run.line.kind != LineKind::kCudaApi || !window_.Holds(time.first)) continue;
        if (const auto id = chunk.FindStat(row, stat::kCorrelationId)) {
          launches_.Add({id->AsInt(), id->AsInt()});
        }
      }
    }
  }

  Chunk Trim(const Chunk& chunk) {
    ChunkCutter cutter(chunk);
    const bool is_device = analysis::IsDevicePlaneName(chunk.plane_name);
    for (const Run& run : chunk.runs) {
      const bool has_other_steps = list_ != nullptr && run.line.kind == LineKind::kSteps;
      for (const Row& row : run.rows) {
        const Range time = TimeOf(run, row);
        if (is_device && time.first >= window_.first && WasLaunchedInSteps(chunk, row)) {
          cutter.Copy(run, row, time.first, time.last);
          gpu_end_ns_ = std::max(gpu_end_ns_, time.last);
        } else if (window_.Overlaps(time) && (!has_other_steps || IsChosenStep(chunk, row, time))) {
          cutter.Copy(run, row, window_.first, window_.last);
        }
      }
    }
    return cutter.Finish();
  }

  // The chosen steps for which the process wrote no event.
  std::vector<Chunk> InferredSteps() const {
    std::vector<Chunk> chunks;
    if (list_ == nullptr) return chunks;
    ChunkBuilder builder(kHostPlane);
    for (const RecordedStep& step : list_->steps) {
      if (has_event_.at({step.start_ns, step.end_ns})) continue;
      const LineInfo& thread = lines_.at(step.thread);
      std::vector<NamedStat> stats = {
          {stat::kIsRoot, StatValue::Int(1)},
          {stat::kStepNumber, StatValue::Int(step.number)},
          {stat::kStepOrigin, StatValue::Text(analysis::CodeOf(list_->origin))}};
      if (list_->has_local_numbers)
        stats.push_back({stat::kCountedFrom, StatValue::Text("capture")});
      builder.Add(builder.RunOf({thread.id, LineKind::kSteps, thread.name, window_.first}),
                  (step.start_ns - window_.first) * 1000, (step.end_ns - step.start_ns) * 1000,
                  "step", stats);
      if (builder.IsFull()) chunks.push_back(builder.Finish());
    }
    if (builder.row_count() > 0) chunks.push_back(builder.Finish());
    return chunks;
  }

  int64_t end_ns() const { return std::max(window_.last, gpu_end_ns_); }

 private:
  bool IsChosenStep(const Chunk& chunk, const Row& row, Range time) const {
    return has_event_.contains(time) && chunk.FindStat(row, stat::kStepNumber);
  }

  bool WasLaunchedInSteps(const Chunk& chunk, const Row& row) const {
    const std::optional<StatValue> id = chunk.FindStat(row, stat::kCorrelationId);
    if (id && launches_.first <= launches_.last) return launches_.Holds(id->AsInt());
    const std::optional<StatValue> step = chunk.FindStat(row, stat::kStepNumber);
    return step && numbers_.contains(step->AsInt());
  }

  const Range window_;
  const StepList* const list_;
  std::map<Range, bool> has_event_;  // For each chosen step.
  absl::flat_hash_set<int64_t> numbers_;
  std::map<uint64_t, LineInfo> lines_;  // One of each thread that has a chosen step.
  Range launches_;                      // The correlation ids of the window's CUDA calls.
  int64_t gpu_end_ns_ = 0;
};

// By the process's id, which is 0 for the host's own events. A process without one is kept whole.
using Trimmers = std::map<uint32_t, ProcessTrimmer>;

// The times of the chosen steps, on the common clock.
struct StepTimes {
  std::map<std::string, Range> of_job;
  Range all;
};

StepTimes TimesOfSteps(const StepChoice& choice, const v1::Manifest& manifest) {
  StepTimes times;
  for (int i = 0; i < manifest.hosts_size(); ++i) {
    const v1::Host& host = manifest.hosts(i);
    for (const v1::Process& process : host.processes()) {
      const auto chosen = choice.steps.find({i, process.id()});
      if (chosen == choice.steps.end()) continue;
      const Range own = TimeOf(chosen->second);
      const Range time{ToCommonNs(host.clock(), own.first), ToCommonNs(host.clock(), own.last)};
      times.of_job[process.job()].Add(time);
      times.all.Add(time);
    }
  }
  return times;
}

Trimmers TrimmersOf(const StepChoice& choice, const StepTimes& times, int index,
                    const v1::Host& host) {
  Trimmers trimmers;
  const auto add = [&](uint32_t id, Range common) {
    trimmers.try_emplace(
        id, Range{ToHostNs(host.clock(), common.first), ToHostNs(host.clock(), common.last)},
        nullptr);
  };
  if (choice.unfinished_jobs.empty()) add(0, times.all);
  for (const v1::Process& process : host.processes()) {
    const auto job = times.of_job.find(process.job());
    if (const auto own = choice.steps.find({index, process.id()}); own != choice.steps.end()) {
      trimmers.try_emplace(process.id(), TimeOf(own->second), &own->second);
    } else if (job != times.of_job.end() && !choice.unfinished_jobs.contains(process.job())) {
      add(process.id(), job->second);
    } else if (choice.unfinished_jobs.empty()) {
      add(process.id(), times.all);
    }
  }
  return trimmers;
}

// What came after the steps of such a job is the evidence of its death, so it is kept whole.
StepChoice WithoutJobsThatDied(StepChoice choice, const v1::Manifest& manifest) {
  std::set<std::string> dead_jobs;
  for (int i = 0; i < manifest.hosts_size(); ++i) {
    for (const v1::Process& process : manifest.hosts(i).processes()) {
      if (process.has_exit() && HasFailed(process) && choice.steps.contains({i, process.id()})) {
        dead_jobs.insert(process.job());
      }
    }
  }
  for (int i = 0; i < manifest.hosts_size(); ++i) {
    for (const v1::Process& process : manifest.hosts(i).processes()) {
      if (dead_jobs.contains(process.job())) choice.steps.erase({i, process.id()});
    }
  }
  choice.unfinished_jobs.insert(dead_jobs.begin(), dead_jobs.end());
  return choice;
}

// Also sets the counts in `host`.
absl::Status TrimStream(const File& from, Trimmers& trimmers, File& to, v1::Host& host) {
  ASSIGN_OR_RETURN(const FrameIndex index, IndexFrames(from));
  if (index.damaged_bytes > 0) return absl::DataLossError(from.path().string() + " is damaged");
  for (const FrameLocation& frame : index.frames) {
    const auto trimmer = trimmers.find(frame.header.process_id());
    if (trimmer == trimmers.end() || !trimmer->second.NeedsPreview(frame.header)) continue;
    ASSIGN_OR_RETURN(const Chunk chunk, ReadChunk(from, frame));
    trimmer->second.Preview(chunk);
  }

  std::map<uint32_t, uint64_t> events;
  std::map<uint32_t, uint64_t> samples;
  const auto append = [&](const Chunk& chunk, uint32_t id, bool holds_events) -> absl::Status {
    if (chunk.RowCount() == 0) return absl::OkStatus();
    const uint64_t count = holds_events ? chunk.RowCount() : 0;
    events[id] += count;
    if (HoldsSamples(chunk)) samples[id] += CountSamples(chunk);
    ASSIGN_OR_RETURN(const std::string bytes, EncodeFrame(chunk, id, count));
    return to.Append(bytes);
  };
  uint64_t end = 0;
  for (const FrameLocation& frame : index.frames) {
    const uint64_t start = std::exchange(end, frame.chunk_offset + frame.chunk_size);
    const auto trimmer = trimmers.find(frame.header.process_id());
    // A chunk with no rows describes a GPU or names a thread.
    if (trimmer == trimmers.end() || frame.header.rows() == 0) {
      ASSIGN_OR_RETURN(const std::string bytes, from.ReadAt(start, end - start));
      RETURN_IF_ERROR(to.Append(bytes));
    } else if (trimmer->second.MayKeep(frame.header)) {
      ASSIGN_OR_RETURN(const Chunk chunk, ReadChunk(from, frame));
      RETURN_IF_ERROR(
          append(trimmer->second.Trim(chunk), trimmer->first, frame.header.events() > 0));
    }
  }
  for (const auto& [id, trimmer] : trimmers) {
    for (const Chunk& chunk : trimmer.InferredSteps()) RETURN_IF_ERROR(append(chunk, id, true));
  }

  for (v1::Process& process : *host.mutable_processes()) {
    if (!trimmers.contains(process.id())) continue;
    process.set_events(events[process.id()]);
    process.set_samples(samples[process.id()]);
  }
  host.mutable_stream()->set_bytes(to.size());
  return to.Sync();
}

}  // namespace

absl::Status TrimToSteps(const StepChoice& chosen, const std::filesystem::path& folder,
                         v1::Manifest& manifest) {
  const StepChoice choice = WithoutJobsThatDied(chosen, manifest);
  if (choice.steps.empty()) return absl::OkStatus();
  const StepTimes times = TimesOfSteps(choice, manifest);
  v1::Manifest trimmed = manifest;
  Range kept = times.all;
  if (!choice.unfinished_jobs.empty()) kept.Add({manifest.start_ns(), manifest.stop_ns()});
  std::map<std::filesystem::path, std::filesystem::path>
      drafts;  // By the stream that each replaces.
  const absl::Cleanup remove_drafts = [&] {
    for (const auto& [stream, draft] : drafts) unlink(draft.c_str());
  };
  for (int i = 0; i < trimmed.hosts_size(); ++i) {
    v1::Host& host = *trimmed.mutable_hosts(i);
    if (host.stream().file().empty()) continue;
    if (host.stream().unfinished()) {
      kept.Add({manifest.start_ns(), manifest.stop_ns()});
      continue;
    }
    const std::filesystem::path path = folder / host.stream().file();
    ASSIGN_OR_RETURN(const File from, File::Open(path, O_RDONLY));
    ASSIGN_OR_RETURN(File to, File::Open(drafts[path] = path.string() + ".trimmed",
                                         O_WRONLY | O_CREAT | O_TRUNC));
    Trimmers trimmers = TrimmersOf(choice, times, i, host);
    RETURN_IF_ERROR(TrimStream(from, trimmers, to, host));
    for (const auto& [id, trimmer] : trimmers) {
      kept.last = std::max(kept.last, ToCommonNs(host.clock(), trimmer.end_ns()));
    }
  }
  for (const auto& [stream, draft] : drafts) {
    if (rename(draft.c_str(), stream.c_str()) != 0) {
      return absl::ErrnoToStatus(errno, "cannot replace " + stream.string());
    }
  }
  trimmed.set_start_ns(kept.first);
  trimmed.set_stop_ns(kept.last);
  manifest = std::move(trimmed);
  return absl::OkStatus();
}

}  // namespace planetrace
