#include "server/tensorflow/reply_space.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>

#include "proto/base/outcome.h"
#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/folding.h"
#include "proto/xplane/op_name.h"
#include "proto/xplane/vocabulary.h"
#include "proto/xplane/xstat.h"

namespace planetrace {
namespace {

using tensorflow::profiler::XEvent;
using tensorflow::profiler::XLine;
using tensorflow::profiler::XPlane;
using tensorflow::profiler::XSpace;

// What a table entry or a line costs beyond its text. In memory, which is more than in the reply.
constexpr size_t kEntryBytes = 128;
constexpr uint32_t kFirstSpareLineId = 1U << 30;

// Adds an encoded message to an encoded message, as one more entry of a repeated field.
void AppendField(int number, absl::string_view message, std::string& to) {
  using google::protobuf::io::CodedOutputStream;
  constexpr int kSizedWireType = 2;
  uint8_t prefix[16];
  uint8_t* end = CodedOutputStream::WriteTagToArray(number << 3 | kSizedWireType, prefix);
  end = CodedOutputStream::WriteVarint64ToArray(message.size(), end);
  to.append(prefix, end).append(message.data(), message.size());
}

}  // namespace

ReplySpace::ReplySpace(const v1::CaptureReport& report) : report_(report) {
  for (int i = 0; i < report.host().processes_size(); ++i) {
    ordinals_[report.host().processes(i).id()] = i;
  }
  ChunkBuilder window(kTaskEnvironmentPlane);
  window.AddPlaneStat({stat::kProfileStartTime, StatValue::Uint(report.start_ns())});
  window.AddPlaneStat({stat::kProfileStopTime, StatValue::Uint(report.stop_ns())});
  Add(window.Finish(), 0);
}

ReplySpace::Plane& ReplySpace::PlaneOf(const Chunk& chunk, uint32_t process_id) {
  if (!absl::StartsWith(chunk.plane_name, kGpuPlanePrefix)) {
    Plane& plane = planes_[chunk.plane_name];
    plane.head.set_name(chunk.plane_name);
    return plane;
  }
  Plane*& card = cards_[{process_id, chunk.plane_id}];
  if (card != nullptr) return *card;
  std::string key = absl::StrCat(process_id, chunk.plane_name);
  for (const Stat& plane_stat : chunk.plane_stats) {
    const NamedStat named = chunk.Resolve(plane_stat);
    if (named.key == stat::kGpuUuid) key = std::string(named.value.text);
  }
  card = &planes_[key];
  if (card->head.name().empty()) {
    int64_t id = chunk.plane_id;
    for (int64_t spare = 0; !card_ids_.insert(id).second;) id = spare++;
    card->head.set_id(id);
    card->head.set_name(absl::StrCat(kGpuPlanePrefix, id));
    size_ += kEntryBytes;
  }
  return *card;
}

std::string ReplySpace::LabelOf(uint32_t process_id) const {
  const auto ordinal = ordinals_.find(process_id);
  if (ordinal == ordinals_.end()) return "";
  return ProcessLabel(report_.host().processes(ordinal->second)) + " ";
}

ReplySpace::Line& ReplySpace::LineOf(Plane& plane, const LineInfo& info, uint32_t process_id) {
  // XProf ties a launch to its step only when both are on one line.
  const LineKind kind = SharesThreadLine(info.kind) ? LineKind::kScopes : info.kind;
  const auto [entry, is_new] = plane.lines.try_emplace({process_id, info.id, kind});
  XLine& head = entry->second.head;
  if (is_new) {
    auto id = static_cast<uint32_t>(info.id);
    const bool keeps_id = kind == LineKind::kScopes || kind == LineKind::kStream;
    if (!keeps_id || plane.line_ids.contains(id)) id = kFirstSpareLineId + plane.line_ids.size();
    while (!plane.line_ids.insert(id).second) ++id;
    head.set_id(id);
    size_ += 2 * kEntryBytes;
  }
  if (is_new || !info.name.empty()) {
    head.set_name(info.name.empty() ? absl::StrCat("Thread ", info.id) : info.name);
    head.set_display_name(absl::StrCat(LabelOf(process_id),
                                       info.display_name.empty() ? head.name() : info.display_name,
                                       SuffixOf(kind)));
  }
  return entry->second;
}

int64_t ReplySpace::StatId(Plane& plane, absl::string_view name) {
  const auto [entry, is_new] = plane.stat_ids.try_emplace(name, plane.stat_ids.size() + 1);
  if (is_new) {
    auto& metadata = (*plane.head.mutable_stat_metadata())[entry->second];
    metadata.set_id(entry->second);
    metadata.set_name(entry->first);
    size_ += kEntryBytes + name.size();
  }
  return entry->second;
}

int64_t ReplySpace::TypeId(Plane& plane, const std::string& name, const std::string& display_name) {
  const auto [entry, is_new] = plane.type_ids.try_emplace(name, plane.type_ids.size() + 1);
  if (is_new) {
    auto& metadata = (*plane.head.mutable_event_metadata())[entry->second];
    metadata.set_id(entry->second);
    metadata.set_name(name);
    metadata.set_display_name(display_name);
    size_ += kEntryBytes + name.size() + display_name.size();
  }
  return entry->second;
}

void ReplySpace::SetStat(Plane& plane, const NamedStat& stat, tensorflow::profiler::XStat& out) {
  out.set_metadata_id(StatId(plane, stat.key));
  SetStatValue(stat.value, stat.value.kind == StatKind::kRef ? StatId(plane, stat.value.text) : 0,
               out);
}

StatValue ReplySpace::Fold(const NamedStat& stat, uint32_t process_id) const {
  StatValue value = stat.value;
  const auto ordinal = ordinals_.find(process_id);
  if (!value.is_integer() || ordinal == ordinals_.end()) return value;
  if (stat.key == stat::kCorrelationId) {
    value.bits = FoldCorrelationId(value.bits, ordinal->second);
  } else if (stat.key == stat::kProducerId || stat.key == stat::kConsumerId) {
    value.bits = FoldFlowId(value.bits, ordinal->second);
  } else if (stat.key == stat::kDeviceId) {
    const auto card = cards_.find({process_id, value.AsInt()});
    if (card != cards_.end()) value.bits = card->second->head.id();
  }
  return value;
}

void ReplySpace::Append(Line& line, const XEvent& event) {
  const auto offset = static_cast<uint32_t>(line.bytes.size());
  AppendField(XLine::kEventsFieldNumber, event.SerializeAsString(), line.bytes);
  const auto size = static_cast<uint32_t>(line.bytes.size() - offset);
  line.events.push_back({event.offset_ps(), event.duration_ps(), offset, size});
  size_ += size;
}

void ReplySpace::AddSampleSlices(Plane& plane, Line& line, std::span<const SampleSlice> slices) {
  for (const SampleSlice& slice : slices) {
    XEvent event;
    event.set_metadata_id(TypeId(plane, slice.name, ""));
    event.set_offset_ps(slice.start_ps);
    event.set_duration_ps(slice.end_ps - slice.start_ps);
    for (const NamedStat& stat : slice.Stats()) SetStat(plane, stat, *event.add_stats());
    Append(line, event);
  }
}

void ReplySpace::Add(const Chunk& chunk, uint32_t process_id) {
  Plane& plane = PlaneOf(chunk, process_id);
  for (const Stat& plane_stat : chunk.plane_stats) {
    if (!plane.stat_names.insert(chunk.strings[plane_stat.key]).second) continue;
    SetStat(plane, chunk.Resolve(plane_stat), *plane.head.add_stats());
  }
  XEvent event;
  StackDepths depths;
  for (const Run& run : chunk.runs) {
    if (run.rows.empty()) continue;
    Line& line = LineOf(plane, run.line, process_id);
    // XProf draws one series for each name in a plane, whoever wrote it.
    const bool is_shared_counter = run.line.kind == LineKind::kCounters && ordinals_.size() > 1;
    const std::string prefix = is_shared_counter ? LabelOf(process_id) : "";
    const int64_t line_ps = (run.line.timestamp_ns - report_.start_ns()) * 1000;
    for (const Row& row : run.rows) {
      if (run.line.kind == LineKind::kSamples) {
        const SampleSlicer::Change change =
            line.slicer.Add(chunk, depths, row, line_ps + row.start_ps, line_ps + row.end_ps());
        AddSampleSlices(plane, line, change.ended);
        continue;
      }
      const EventType& type = chunk.types[row.type];
      event.Clear();
      event.set_metadata_id(TypeId(plane, prefix + type.name, type.display_name));
      event.set_offset_ps(line_ps + row.start_ps);
      event.set_duration_ps(row.duration_ps);
      chunk.ForEachStat(row, [&](const NamedStat& stat) {
        SetStat(plane, {stat.key, Fold(stat, process_id)}, *event.add_stats());
      });
      // XProf's op stats pass over a bare "aten::mm".
      if (run.line.kind == LineKind::kTorch && absl::StrContains(type.name, "::")) {
        SetStat(plane, {stat::kTfOp, StatValue::Text(ParseOpName(type.name).ForXProf())},
                *event.add_stats());
      }
      Append(line, event);
    }
  }
}

std::string ReplySpace::Encode(Plane plane) {
  std::string encoded = plane.head.SerializeAsString();
  while (!plane.lines.empty()) {
    Line line = std::move(plane.lines.extract(plane.lines.begin()).mapped());
    std::sort(line.events.begin(), line.events.end(), [](const auto& a, const auto& b) {
      return std::tie(a.start_ps, b.duration_ps, a.offset) <
             std::tie(b.start_ps, a.duration_ps, b.offset);
    });
    std::string sorted = line.head.SerializeAsString();
    sorted.reserve(sorted.size() + line.bytes.size());
    for (; !line.events.empty(); line.events.pop_front()) {
      sorted.append(line.bytes, line.events[0].offset, line.events[0].size);
    }
    std::string().swap(line.bytes);
    AppendField(XPlane::kLinesFieldNumber, sorted, encoded);
  }
  return encoded;
}

std::string ReplySpace::Finish() && {
  std::string encoded;
  for (auto& [key, plane] : planes_) {
    for (auto& [line_key, line] : plane.lines) AddSampleSlices(plane, line, line.slicer.Finish());
    AppendField(XSpace::kPlanesFieldNumber, Encode(std::move(plane)), encoded);
  }
  XSpace rest;
  const v1::Host& host = report_.host();
  rest.add_hostnames(host.name());
  if (host.status() != kComplete) rest.add_warnings(host.name() + ": " + host.reason());
  for (const v1::Process& process : host.processes()) {
    if (process.status() == kComplete) continue;
    rest.add_warnings(absl::StrCat(ProcessLabel(process), ": ", process.reason()));
  }
  rest.AppendToString(&encoded);
  return encoded;
}

}  // namespace planetrace
