#include "proto/xplane/plane_splitter.h"

#include "proto/base/status.h"

namespace planetrace {

using tensorflow::profiler::XStat;

PlaneSplitter::PlaneSplitter(const tensorflow::profiler::XPlane& head, PlaneMetadata& metadata,
                             absl::FunctionRef<absl::Status(Chunk)> take)
    : metadata_(metadata), take_(take), builder_(head.name(), head.id()) {
  for (const XStat& stat : head.stats()) builder_.chunk().plane_stats.push_back(StatOf(stat));
}

absl::Status PlaneSplitter::KeepStat(int64_t id) {
  RETURN_IF_ERROR(FlushIfFull());
  StringOf(id);
  return absl::OkStatus();
}

absl::Status PlaneSplitter::KeepType(int64_t id) {
  RETURN_IF_ERROR(FlushIfFull());
  TypeOf(id);
  return absl::OkStatus();
}

size_t PlaneSplitter::AddLine(const tensorflow::profiler::XLine& line) {
  lines_.push_back({{line.id(), LineKind::kImported, line.name(), line.timestamp_ns(),
                     line.display_id(), line.display_name(), line.duration_ps()}});
  StartRun(lines_.back());
  return lines_.size() - 1;
}

absl::Status PlaneSplitter::AddEvent(size_t index, const tensorflow::profiler::XEvent& event) {
  RETURN_IF_ERROR(FlushIfFull());
  Line& line = lines_[index];
  if (line.chunk != chunk_count_) StartRun(line);
  stats_.clear();
  for (const XStat& stat : event.stats()) stats_.push_back(StatOf(stat));
  if (event.has_num_occurrences()) {
    stats_.push_back({builder_.StringOf(""), StatKind::kOccurrences,
                      static_cast<uint64_t>(event.num_occurrences())});
  }
  Row row = builder_.MakeRow(TypeOf(event.metadata_id()), stats_);
  row.start_ps = event.offset_ps();
  row.duration_ps = event.duration_ps();
  builder_.Append(line.run, row);
  return absl::OkStatus();
}

absl::Status PlaneSplitter::FlushIfFull() {
  if (!builder_.IsFull()) return absl::OkStatus();
  strings_.clear();
  types_.clear();
  ++chunk_count_;
  return take_(builder_.Finish());
}

// ChunkBuilder::RunOf would merge lines by their ids, and two lines of a plane may share an id.
void PlaneSplitter::StartRun(Line& line) {
  line.run = static_cast<uint32_t>(builder_.chunk().runs.size());
  line.chunk = chunk_count_;
  builder_.chunk().runs.push_back({line.info});
}

uint32_t PlaneSplitter::StringOf(int64_t id) {
  const auto [entry, is_new] = strings_.try_emplace(id);
  if (!is_new) return entry->second;
  const tensorflow::profiler::XStatMetadata& metadata = metadata_.StatOf(id);
  entry->second = builder_.AddString(metadata.name());
  builder_.chunk().stat_metadata.push_back({entry->second, id, metadata.description()});
  return entry->second;
}

uint32_t PlaneSplitter::TypeOf(int64_t id) {
  const auto [entry, is_new] = types_.try_emplace(id);
  if (!is_new) return entry->second;
  const tensorflow::profiler::XEventMetadata& metadata = metadata_.TypeOf(id);
  EventType type{metadata.name(), metadata.display_name(), metadata.metadata(), id};
  for (const XStat& stat : metadata.stats()) type.stats.push_back(StatOf(stat));
  type.child_ids.assign(metadata.child_id().begin(), metadata.child_id().end());
  return entry->second = builder_.AddType(std::move(type));
}

Stat PlaneSplitter::StatOf(const XStat& stat) {
  const uint32_t key = StringOf(stat.metadata_id());
  switch (stat.value_case()) {
    case XStat::kDoubleValue:
      return {key, StatKind::kDouble, std::bit_cast<uint64_t>(stat.double_value())};
    case XStat::kUint64Value:
      return {key, StatKind::kUint64, stat.uint64_value()};
    case XStat::kInt64Value:
      return {key, StatKind::kInt64, static_cast<uint64_t>(stat.int64_value())};
    case XStat::kStrValue:
      return {key, StatKind::kString, builder_.StringOf(stat.str_value())};
    case XStat::kBytesValue:
      return {key, StatKind::kBytes, builder_.AddString(stat.bytes_value())};
    case XStat::kRefValue:
      return {key, StatKind::kRef, StringOf(static_cast<int64_t>(stat.ref_value()))};
    default:
      return {key};
  }
}

}  // namespace planetrace
