#include "tests/proto/xplane/xplane_chunks.h"

#include <algorithm>
#include <map>

#include "proto/base/status.h"
#include "proto/xplane/plane_splitter.h"
#include "proto/xplane/xstat.h"

namespace planetrace {
namespace {

using tensorflow::profiler::XEvent;
using tensorflow::profiler::XEventMetadata;
using tensorflow::profiler::XLine;
using tensorflow::profiler::XPlane;
using tensorflow::profiler::XStat;
using tensorflow::profiler::XStatMetadata;

template <typename Map>
std::vector<int64_t> SortedIds(const Map& map) {
  std::vector<int64_t> ids;
  ids.reserve(map.size());
  for (const auto& entry : map) ids.push_back(entry.first);
  std::sort(ids.begin(), ids.end());
  return ids;
}

class WholePlane : public PlaneMetadata {
 public:
  explicit WholePlane(const XPlane& plane) : plane_(plane) {}

  const XStatMetadata& StatOf(int64_t id) override { return Find(plane_.stat_metadata(), id); }
  const XEventMetadata& TypeOf(int64_t id) override { return Find(plane_.event_metadata(), id); }

 private:
  template <typename Metadata>
  static const Metadata& Find(const google::protobuf::Map<int64_t, Metadata>& map, int64_t id) {
    const auto found = map.find(id);
    return found == map.end() ? Metadata::default_instance() : found->second;
  }

  const XPlane& plane_;
};

class Joiner {
 public:
  explicit Joiner(std::span<const Chunk> chunks) {
    for (const Chunk& chunk : chunks) {
      for (const StatMetadata& known : chunk.stat_metadata) {
        last_id_ = std::max(last_id_, known.id);
      }
      for (const EventType& type : chunk.types) last_id_ = std::max(last_id_, type.id.value_or(0));
    }
    for (const Chunk& chunk : chunks) Add(chunk);
  }

  XPlane Finish() {
    for (XLine& line : *plane_.mutable_lines()) {
      auto& events = *line.mutable_events();
      std::stable_sort(events.pointer_begin(), events.pointer_end(),
                       [](const XEvent* a, const XEvent* b) {
                         return StartsBefore({a->offset_ps(), a->duration_ps()},
                                             {b->offset_ps(), b->duration_ps()});
                       });
    }
    return std::move(plane_);
  }

 private:
  int64_t IdByName(std::map<std::string, int64_t>& ids, const std::string& name) {
    int64_t& id = ids[name];
    if (id == 0) id = ++last_id_;
    return id;
  }

  XStatMetadata& DefineStat(int64_t id, const std::string& name) {
    XStatMetadata& metadata = (*plane_.mutable_stat_metadata())[id];
    metadata.set_id(id);
    metadata.set_name(name);
    return metadata;
  }

  int64_t StatId(const Chunk& chunk, uint64_t string) {
    std::optional<int64_t>& id = stat_ids_[string];
    if (!id) {
      id = IdByName(stats_by_name_, chunk.strings[string]);
      DefineStat(*id, chunk.strings[string]);
    }
    return *id;
  }

  void SetStat(const Chunk& chunk, const Stat& stat, XStat& out) {
    out.set_metadata_id(StatId(chunk, stat.key));
    SetStatValue(chunk.ValueOf(stat.kind, stat.bits),
                 stat.kind == StatKind::kRef ? StatId(chunk, stat.bits) : 0, out);
  }

  int64_t DefineType(const Chunk& chunk, const EventType& type) {
    XEventMetadata metadata;
    const int64_t id = type.id ? *type.id : IdByName(types_by_name_, type.name);
    metadata.set_id(id);
    metadata.set_name(type.name);
    metadata.set_display_name(type.display_name);
    metadata.set_metadata(type.metadata);
    for (const Stat& stat : type.stats) SetStat(chunk, stat, *metadata.add_stats());
    metadata.mutable_child_id()->Add(type.child_ids.begin(), type.child_ids.end());
    (*plane_.mutable_event_metadata())[id] = std::move(metadata);
    return id;
  }

  XLine& LineOf(const LineInfo& info) {
    XLine*& line = lines_[{info.id, info.name}];
    if (line != nullptr) return *line;
    line = plane_.add_lines();
    line->set_id(info.id);
    line->set_name(info.name);
    line->set_timestamp_ns(info.timestamp_ns);
    line->set_display_id(info.display_id);
    line->set_display_name(info.display_name);
    line->set_duration_ps(info.duration_ps);
    return *line;
  }

  void Add(const Chunk& chunk) {
    plane_.set_id(chunk.plane_id);
    plane_.set_name(chunk.plane_name);
    stat_ids_.assign(chunk.strings.size(), std::nullopt);
    for (const StatMetadata& known : chunk.stat_metadata) {
      stat_ids_[known.string] = known.id;
      DefineStat(known.id, chunk.strings[known.string]).set_description(known.description);
    }
    if (plane_.stats().empty()) {
      for (const Stat& stat : chunk.plane_stats) SetStat(chunk, stat, *plane_.add_stats());
    }
    std::vector<int64_t> type_ids;
    type_ids.reserve(chunk.types.size());
    for (const EventType& type : chunk.types) type_ids.push_back(DefineType(chunk, type));
    for (const Run& run : chunk.runs) {
      XLine& line = LineOf(run.line);
      for (const Row& row : run.rows) {
        XEvent& event = *line.add_events();
        event.set_metadata_id(type_ids[row.type]);
        event.set_offset_ps(row.start_ps + (run.line.timestamp_ns - line.timestamp_ns()) * 1000);
        event.set_duration_ps(row.duration_ps);
        uint32_t at = row.values_at;
        for (const StatSlot& slot : chunk.shapes[row.shape]) {
          const uint64_t bits = chunk.values[at++];
          if (slot.kind == StatKind::kOccurrences) {
            event.set_num_occurrences(static_cast<int64_t>(bits));
          } else {
            SetStat(chunk, {slot.key, slot.kind, bits}, *event.add_stats());
          }
        }
      }
    }
  }

  XPlane plane_;
  int64_t last_id_ = 0;
  std::map<std::string, int64_t> stats_by_name_;
  std::map<std::string, int64_t> types_by_name_;
  std::map<std::pair<int64_t, std::string>, XLine*> lines_;
  std::vector<std::optional<int64_t>> stat_ids_;  // Of the current chunk's strings.
};

}  // namespace

absl::Status SplitIntoChunks(const XPlane& plane, absl::FunctionRef<absl::Status(Chunk)> take) {
  WholePlane metadata(plane);
  PlaneSplitter splitter(plane, metadata, take);
  for (const int64_t id : SortedIds(plane.stat_metadata())) RETURN_IF_ERROR(splitter.KeepStat(id));
  for (const int64_t id : SortedIds(plane.event_metadata())) RETURN_IF_ERROR(splitter.KeepType(id));
  for (const XLine& line : plane.lines()) {
    const size_t index = splitter.AddLine(line);
    for (const XEvent& event : line.events()) RETURN_IF_ERROR(splitter.AddEvent(index, event));
  }
  return splitter.Finish();
}

XPlane JoinChunks(std::span<const Chunk> chunks) { return Joiner(chunks).Finish(); }

}  // namespace planetrace
