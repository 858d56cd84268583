#include "client/import/trace/torch_writer.h"

#include "absl/strings/str_cat.h"
#include "proto/base/status.h"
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
  return EndEvent(plane);
}

absl::Status TorchWriter::Copy(const Target& target, const StagedStream::Item& event,
                               const std::vector<NamedStat>& added) {
  ChunkBuilder& plane = *target.plane;
  LoadedChunk& source = *event.source;
  const auto remember = [&](uint64_t& memo, const auto& look_up) {
    if (memo >> 32 != chunk_number_) memo = chunk_number_ << 32 | look_up();
    return static_cast<uint32_t>(memo);
  };
  const auto string_of = [&](uint64_t index) {
    return remember(source.string_memo[index],
                    [&] { return plane.StringOf(source.chunk.strings[index]); });
  };
  const Shape& shape = source.chunk.shapes[event.row->shape];
  const uint64_t* const values = source.chunk.values.data() + event.row->values_at;
  stats_.resize(shape.size() + added.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    stats_[i] = {string_of(shape[i].key), shape[i].kind,
                 IndexesStrings(shape[i].kind) ? string_of(values[i]) : values[i]};
  }
  for (size_t i = 0; i < added.size(); ++i) stats_[shape.size() + i] = plane.StatOf(added[i]);
  const uint32_t type =
      remember(source.type_memo[event.row->type], [&] { return plane.TypeOf(event.name()); });
  Row row = plane.MakeRow(type, stats_);
  row.start_ps = event.start_ps;
  row.duration_ps = event.duration_ps;
  plane.Append(plane.RunOf(target.line), row);
  return EndEvent(plane);
}

absl::Status TorchWriter::EndEvent(ChunkBuilder& plane) {
  if (++written_ % kEventsPerAdvance == 0) advance_(kEventsPerAdvance);
  RETURN_IF_ERROR(output_.FlushIfFull(plane, ImportedHost::kProcessId, kTraceChunkShare));
  chunk_number_ += plane.row_count() == 0 ? 1 : 0;
  return absl::OkStatus();
}

absl::Status TorchWriter::Finish() {
  advance_(written_ % kEventsPerAdvance);
  return output_.Flush();
}

}  // namespace planetrace
