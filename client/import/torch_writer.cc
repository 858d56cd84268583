#include "client/import/torch_writer.h"

#include "absl/strings/str_cat.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

constexpr uint64_t kEventsPerAdvance = 1 << 14;

}  // namespace

const TorchWriter::Target& TorchWriter::TargetOf(const StagedStream::Item& event, LineKind kind,
                                                 size_t thread) {
  const auto [entry, is_new] = targets_.try_emplace({event.track, kind, thread});
  if (!is_new) return entry->second;
  const TracePid& pid = trace_.pids[event.group->pid];
  LineInfo line{event.track->line.id, kind, "", StagedStream::OriginNs(trace_) + trace_.base_ns};
  if (const auto named = pid.thread_names.find(line.id); named != pid.thread_names.end()) {
    line.name = named->second;
  }
  if (kind == LineKind::kCounters) {
    line.name = kCounterLine;
  } else if (event.placed->is_on_device) {
    if (kind != LineKind::kImported) {
      line.name = absl::StrCat(kind == LineKind::kStream ? "Stream #" : "On stream ", line.id);
    }
  } else if (event.group->pid != window_.main_pid || thread > 0) {
    // Its tid may be that of one of the process's own threads.
    if (line.name.empty())
      line.name = absl::StrCat(pid.name.empty() ? pid.text : pid.name, " ", line.id);
    const int64_t spare = kFirstSpareLine + kMaxTraceTableSize + std::ssize(spare_lines_);
    line.id = spare_lines_.try_emplace({event.group->pid, line.id, thread}, spare).first->second;
  }
  return entry->second = {&output_.PlaneOf(event.placed->plane_name, event.placed->plane_id), line};
}

absl::Status TorchWriter::Write(const Target& target, int64_t start_ps, int64_t duration_ps,
                                absl::string_view name, const std::vector<NamedStat>& stats) {
  ChunkBuilder& plane = *target.plane;
  plane.Add(plane.RunOf(target.line), start_ps, duration_ps, name, stats);
  if (++written_ % kEventsPerAdvance == 0) advance_(kEventsPerAdvance);
  return output_.FlushIfFull(plane);
}

absl::Status TorchWriter::Finish() {
  advance_(written_ % kEventsPerAdvance);
  return output_.Flush();
}

}  // namespace planetrace
