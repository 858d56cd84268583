// The half of XSpaceMerger that serializes events. xspace_merger.cc has their planes and lines.
#include "absl/strings/match.h"
#include "client/export/timeline.h"
#include "client/export/xspace_merger.h"
#include "proto/xplane/op_name.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

constexpr size_t kMaxOpNames = 1 << 16;
constexpr int kRoleBits = 3;
constexpr size_t kMaxAddedStats = 3;

// A shape's memo is the room that its stats need, with a low bit that says to add their texts.
size_t RoomFor(const Event& event) {
  const Chunk& chunk = event.source->chunk;
  const Shape& shape = chunk.shapes[event.row->shape];
  const auto is_inline = [](const StatSlot& slot) {
    return slot.kind == StatKind::kString || slot.kind == StatKind::kBytes;
  };
  uint64_t& memo = event.source->shape_memo[event.row->shape];
  if (memo == 0) {
    memo =
        (XEventEncoder::kEventBytes + (shape.size() + kMaxAddedStats) * XEventEncoder::kStatBytes) |
        (std::any_of(shape.begin(), shape.end(), is_inline) ? 1 : 0);
  }
  size_t room = memo;
  for (size_t i = 0; (memo & 1) != 0 && i < shape.size(); ++i) {
    if (is_inline(shape[i])) room += chunk.strings[chunk.values[event.row->values_at + i]].size();
  }
  return room;
}

// XProf counts any device event that has a launch or an op as compute.
int64_t WaitKeyOf(const std::string& key, XSpaceWriter::Plane& plane) {
  return plane.StatId(key == stat::kCorrelationId || key == stat::kTfOp ? "waiting_" + key : key);
}

}  // namespace

// The string's stat id, above its role as a key.
uint64_t XSpaceMerger::MemoizeString(LoadedChunk& loaded, uint64_t string,
                                     XSpaceWriter::Plane& plane) {
  const std::string& text = loaded.chunk.strings[string];
  KeyRole role = KeyRole::kOther;
  if (text == stat::kCorrelationId) role = KeyRole::kCorrelation;
  if (text == stat::kProducerId || text == stat::kConsumerId) role = KeyRole::kFlow;
  if (text == stat::kDeviceId) role = KeyRole::kDevice;
  if (text == stat::kIsRoot) role = KeyRole::kRoot;
  if (text == stat::kStepNumber) role = KeyRole::kStep;
  if (text == stat::kTensorShapes) role = KeyRole::kShape;
  return loaded.string_memo[string] = plane.StatId(text) << kRoleBits | static_cast<uint64_t>(role);
}

uint64_t XSpaceMerger::Remap(KeyRole role, uint64_t id, uint64_t ordinal) const {
  if (role == KeyRole::kCorrelation) return FoldCorrelationId(id, ordinal);
  if (role == KeyRole::kFlow) return FoldFlowId(id, ordinal);
  const auto gpu = gpu_of_ordinal_.find({ordinal, id});
  return gpu == gpu_of_ordinal_.end() ? id : gpu->second;
}

// XProf's op stats pass over a bare "aten::mm". Returns 0 for what is no operator.
int64_t XSpaceMerger::OpIdOf(const Event& event, int64_t type_id, XSpaceWriter::Plane& plane) {
  if (op_of_type_.size() >= kMaxOpNames) op_of_type_.clear();
  const auto [entry, is_new] = op_of_type_.try_emplace(type_id);
  if (is_new && absl::StrContains(event.name(), "::") && !event.FindStat(stat::kTfOp)) {
    op_key_ = plane.StatId(stat::kTfOp);
    entry->second = plane.StatId(ParseOpName(event.name()).ForXProf());
  }
  return entry->second;
}

// A line's events must be in the order of their starts, so a slice is written when it begins, and
// gets its duration when it ends. Its tag is where that goes.
void XSpaceMerger::AddStackSample(const Event& event, const Target& target) {
  const SampleSlicer::Change change = SliceSample(event, slicers_[event.track->index]);
  EndSampleSlices(*target.line, change.ended);
  XSpaceWriter::Plane& plane = *target.output->writer;
  for (SampleSlice& slice : change.begun) {
    const std::vector<NamedStat> stats = slice.Stats();
    const size_t room = XEventEncoder::kEventBytes + stats.size() * XEventEncoder::kStatBytes;
    XEventEncoder encoder(Spill::Reserve(*target.line->events, room), plane.TypeId(slice.name), 0);
    encoder.SetOffset(slice.start_ps);
    for (const auto& [key, value] : stats) {
      encoder.AddNumber(plane.StatId(key), value.kind,
                        value.is_text() ? plane.StatId(value.text) : value.bits);
    }
    encoder.LeaveRoomForDuration();
    writer_.CommitEvent(*target.line, encoder.Finish());
    slice.tag = target.line->events->size() - XEventEncoder::kPaddedBytes;
  }
}

void XSpaceMerger::EndSampleSlices(XSpaceWriter::Line& line, std::span<const SampleSlice> slices) {
  for (const SampleSlice& slice : slices) {
    const auto bytes = XEventEncoder::PaddedDuration(slice.end_ps - slice.start_ps);
    writer_.Overwrite(line, slice.tag, {bytes.data(), bytes.size()});
  }
}

[[gnu::always_inline]] inline XSpaceMerger::Noted XSpaceMerger::AddStats(const Event& event,
                                                                         const Target& target,
                                                                         XEventEncoder& encoder) {
  LoadedChunk& loaded = *event.source;
  const Chunk& chunk = loaded.chunk;
  XSpaceWriter::Plane& plane = *target.output->writer;
  const bool is_wait = event.track->line.kind == LineKind::kWaits;
  const auto memo_of = [&](uint64_t string) {
    const uint64_t memo = loaded.string_memo[string];
    return memo != 0 ? memo : MemoizeString(loaded, string, plane);
  };
  Noted noted;
  const uint64_t* values = chunk.values.data() + event.row->values_at;
  for (const StatSlot slot : chunk.shapes[event.row->shape]) {
    uint64_t bits = *values++;
    if (slot.kind == StatKind::kOccurrences) {
      encoder.SetOccurrences(bits);
      continue;
    }
    const uint64_t key = memo_of(slot.key);
    const auto role = static_cast<KeyRole>(key & ((1 << kRoleBits) - 1));
    const int64_t key_id = is_wait ? WaitKeyOf(chunk.strings[slot.key], plane)
                                   : static_cast<int64_t>(key >> kRoleBits);
    if (IndexesStrings(slot.kind)) {
      if (role == KeyRole::kShape) noted.shape = &chunk.strings[bits];
      if (slot.kind != StatKind::kRef) {
        encoder.AddText(key_id, slot.kind, chunk.strings[bits]);
        continue;
      }
      bits = memo_of(bits) >> kRoleBits;
    } else if (role <= KeyRole::kDevice && slot.kind != StatKind::kDouble) {
      bits = Remap(role, bits, target.ordinal);
    }
    encoder.AddNumber(key_id, slot.kind, bits);
    if (slot.kind != StatKind::kInt64) continue;
    if (role == KeyRole::kStep) noted.step = static_cast<int64_t>(bits);
    if (role == KeyRole::kRoot && bits == 1) noted.root_end = encoder.size();
  }
  return noted;
}

// It makes the marker the producer of a flow, unless it is one.
void XSpaceMerger::CommitMarker(const Event& event, const Target& target, const Noted& noted,
                                XEventEncoder& encoder) {
  const StatValue type = event.FindStat(stat::kProducerType).value_or(StatValue());
  const StatValue id = event.FindStat(stat::kProducerId).value_or(StatValue());
  OverviewSteps::Flow flow{type.AsInt(), FoldFlowId(id.bits, target.ordinal)};
  if (type.kind != StatKind::kInt64 || !id.is_integer()) {
    XSpaceWriter::Plane& plane = *target.output->writer;
    flow = target.overview->NewFlow();
    encoder.AddNumber(plane.StatId(stat::kProducerType), StatKind::kInt64, flow.type);
    encoder.AddNumber(plane.StatId(stat::kProducerId), StatKind::kUint64, flow.id);
  }
  const size_t bytes_after_root = encoder.size() - noted.root_end;
  writer_.CommitEvent(*target.line, encoder.Finish());
  target.overview->AddMarker({{event.start_ps, event.end_ps()},
                              *noted.step,
                              flow,
                              target.line,
                              target.line->events->size() - bytes_after_root - 1},
                             event.track->line.id);
}

void XSpaceMerger::AddEvent(const Event& event) {
  LoadedChunk& loaded = *event.source;
  const Shape& shape = loaded.chunk.shapes[event.row->shape];
  const LineKind kind = event.track->line.kind;
  const auto index = static_cast<size_t>(event.track->index);
  const Target& target = index < targets_.size() && targets_[index].line != nullptr
                             ? targets_[index]
                             : TargetOf(*event.track);
  if (kind == LineKind::kSamples) return AddStackSample(event, target);
  XSpaceWriter::Plane& plane = *target.output->writer;
  const uint64_t type_memo = loaded.type_memo[event.row->type];
  const int64_t type_id = type_memo != 0 && kind != LineKind::kCounters
                              ? static_cast<int64_t>(~type_memo)
                              : TypeIdOf(loaded, event.row->type, kind == LineKind::kCounters);
  const int64_t op_id = kind == LineKind::kTorch ? OpIdOf(event, type_id, plane) : 0;

  XEventEncoder encoder(Spill::Reserve(*target.line->events, RoomFor(event)), type_id,
                        event.duration_ps);
  if (shape.empty() || shape.back().kind != StatKind::kOccurrences)
    encoder.SetOffset(event.start_ps);
  const Noted noted = AddStats(event, target, encoder);
  if (op_id != 0) encoder.AddNumber(op_key_, StatKind::kRef, op_id);
  if (kind == LineKind::kStream) {
    target.output->precision.Mark(event.name(), type_id, noted.shape, plane, encoder);
  }
  if (target.overview != nullptr) {
    // A launch can carry the stats of the step around it.
    if (noted.root_end != 0 && noted.step && SharesThreadLine(kind) && kind != LineKind::kCudaApi) {
      return CommitMarker(event, target, noted, encoder);
    }
    target.overview->AddEvent(event, plane, noted.step);
  }
  writer_.CommitEvent(*target.line, encoder.Finish());
}

}  // namespace planetrace
