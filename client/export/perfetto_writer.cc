#include "client/export/perfetto_writer.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>

#include "client/export/timeline.h"

namespace planetrace {
namespace {

using perfetto::DebugAnnotation;
using perfetto::Packet;
using perfetto::TrackEvent;

// Each of these writes at `at`, and returns where it ended.
namespace wire {

using Output = google::protobuf::io::CodedOutputStream;
enum Type { kVarint = 0, kFixed64 = 1, kSized = 2 };

[[gnu::always_inline]] inline char* Varint(char* at, uint64_t value) {
  for (; value >= 0x80; value >>= 7) *at++ = static_cast<char>(value | 0x80);
  *at = static_cast<char>(value);
  return at + 1;
}

[[gnu::always_inline]] inline char* Field(char* at, int field, uint64_t value,
                                          Type type = kVarint) {
  return Varint(Varint(at, field << 3 | type), value);
}

[[gnu::always_inline]] inline char* Fixed(char* at, int field, uint64_t value) {
  return reinterpret_cast<char*>(Output::WriteLittleEndian64ToArray(
      value, reinterpret_cast<uint8_t*>(Varint(at, field << 3 | kFixed64))));
}

// A message of under 128 bytes has a head of two, which is filled in once its end is known.
constexpr int kShortHeadBytes = 2;
[[gnu::always_inline]] inline char* EndShortMessage(char* head, int field, char* end) {
  head[0] = static_cast<char>(field << 3 | kSized);
  head[1] = static_cast<char>(end - head - kShortHeadBytes);
  return end;
}

}  // namespace wire

constexpr uint32_t kSequenceId = 1;
// More than an annotation or a flow needs, and than a packet does besides those.
constexpr size_t kAnnotationBytes = 32;
constexpr size_t kPacketBytes = 96;

// For a text, `bits` is its interned id.
[[gnu::always_inline]] inline char* PutAnnotation(char* head, uint32_t key, StatKind kind,
                                                  uint64_t bits) {
  char* at = wire::Field(head + wire::kShortHeadBytes, DebugAnnotation::kNameIidFieldNumber, key);
  if (IndexesStrings(kind)) {
    at = wire::Field(at, DebugAnnotation::kStringValueIidFieldNumber, bits);
  } else if (kind == StatKind::kDouble) {
    at = wire::Fixed(at, DebugAnnotation::kDoubleValueFieldNumber, bits);
  } else if (kind == StatKind::kUint64) {
    at = wire::Field(at, DebugAnnotation::kUintValueFieldNumber, bits);
  } else {
    at = wire::Field(at, DebugAnnotation::kIntValueFieldNumber, bits);
  }
  return wire::EndShortMessage(head, TrackEvent::kDebugAnnotationsFieldNumber, at);
}

// Writes a packet whose event has a track, a type and the few bytes that `add_fields` gives it.
template <typename AddFields>
void WriteShortEvent(OutputFile& output, uint64_t track, int64_t time_ns, TrackEvent::Type type,
                     AddFields add_fields) {
  char* const packet = output.Reserve(kPacketBytes);
  char* at = wire::Field(packet + wire::kShortHeadBytes, Packet::kTimestampFieldNumber, time_ns);
  char* const event = wire::Field(at, Packet::kTrustedPacketSequenceIdFieldNumber, kSequenceId);
  at = wire::Field(event + wire::kShortHeadBytes, TrackEvent::kTypeFieldNumber, type);
  at = add_fields(wire::Field(at, TrackEvent::kTrackUuidFieldNumber, track));
  wire::EndShortMessage(event, Packet::kTrackEventFieldNumber, at);
  output.Advance(wire::EndShortMessage(packet, perfetto::Trace::kPacketFieldNumber, at));
}

}  // namespace

PerfettoWriter::PerfettoWriter(OutputFile& output, int64_t origin_ns) : output_(output) {
  perfetto::Trace trace;
  trace.mutable_packet()->set_sequence_flags(Packet::INTERNED_DATA_CLEARED);
  for (const auto& [id, time_ns] : {std::pair{perfetto::ClockSnapshot::BOOTTIME, int64_t{0}},
                                    {perfetto::ClockSnapshot::REALTIME, origin_ns}}) {
    auto& clock = *trace.mutable_packet()->mutable_clock_snapshot()->add_clocks();
    clock.set_clock_id(id);
    clock.set_timestamp(std::max<int64_t>(time_ns, 0));
  }
  Write(trace);
}

uint64_t PerfettoWriter::Describe(perfetto::TrackDescriptor track) {
  if (!track.has_uuid()) track.set_uuid(++last_uuid_);
  perfetto::Trace trace;
  *trace.mutable_packet()->mutable_track_descriptor() = std::move(track);
  Write(trace);
  return trace.packet().track_descriptor().uuid();
}

void PerfettoWriter::StartOver() {
  for (StringInterner& table : tables_) table.Clear();
  interned_bytes_ = 0;
  new_texts_.mutable_packet()->set_sequence_flags(Packet::NEEDS_INTERNED_DATA |
                                                  Packet::INTERNED_DATA_CLEARED);
}

PerfettoWriter::Label PerfettoWriter::LabelOf(absl::string_view name, absl::string_view category) {
  return {Intern(kNames, name), Intern(kCategories, category)};
}

uint32_t PerfettoWriter::Intern(Table table, absl::string_view text) {
  StringInterner& texts = tables_[table];
  const size_t bytes_before = texts.bytes();
  const uint32_t id = texts.Intern(text, [&] {
    perfetto::InternedData& data = *new_texts_.mutable_packet()->mutable_interned_data();
    Entries* const entries[] = {data.mutable_event_categories(), data.mutable_event_names(),
                                data.mutable_debug_annotation_names(),
                                data.mutable_debug_annotation_string_values()};
    perfetto::InternedData::Entry& entry = *entries[table]->Add();
    entry.set_iid(texts.size() + 1);
    entry.set_text(text.data(), text.size());
    return static_cast<uint32_t>(entry.iid());
  });
  interned_bytes_ += texts.bytes() - bytes_before;
  return id;
}

inline char* PerfettoWriter::RoomInEvent(size_t size) {
  if (event_.size() - event_size_ < size) event_.resize(2 * event_size_ + size);
  return event_.data() + event_size_;
}

void PerfettoWriter::AddStats(const Event& event) {
  const Chunk& chunk = event.source->chunk;
  uint64_t* const memos = event.source->string_memo.data();
  // One string can be both a key and a value, so each table has half of its memo.
  const auto id_of = [&](Table table, uint64_t string) __attribute__((always_inline)) {
    const int shift = table == kKeys ? 0 : 32;
    const auto cached = [&] { return static_cast<uint32_t>(memos[string] >> shift); };
    if (cached() == 0) [[unlikely]] {
      memos[string] |= uint64_t{Intern(table, chunk.strings[string])} << shift;
    }
    return cached();
  };
  const size_t count = event.type().stats.size() + chunk.shapes[event.row->shape].size();
  char* at = RoomInEvent(count * kAnnotationBytes);
  ForEachShownStat(
      event, [&](const Stat& stat) __attribute__((always_inline)) {
        const uint32_t key = id_of(kKeys, stat.key);
        at = PutAnnotation(at, key, stat.kind,
                           IndexesStrings(stat.kind) ? id_of(kValues, stat.bits) : stat.bits);
      });
  event_size_ = at - event_.data();
}

void PerfettoWriter::AddStat(const NamedStat& stat) {
  const uint32_t key = Intern(kKeys, stat.key);
  const bool is_text = stat.value.is_text();
  const char* end =
      PutAnnotation(RoomInEvent(kAnnotationBytes), key, is_text ? StatKind::kRef : StatKind::kInt64,
                    is_text ? Intern(kValues, stat.value.text) : stat.value.bits);
  event_size_ = end - event_.data();
}

void PerfettoWriter::StartFlow(uint64_t id) {
  const char* end = wire::Fixed(RoomInEvent(kAnnotationBytes), TrackEvent::kFlowIdsFieldNumber, id);
  event_size_ = end - event_.data();
}

void PerfettoWriter::EndFlow(uint64_t id) {
  const char* end =
      wire::Fixed(RoomInEvent(kAnnotationBytes), TrackEvent::kTerminatingFlowIdsFieldNumber, id);
  event_size_ = end - event_.data();
}

void PerfettoWriter::Emit(Label label, uint64_t track, int64_t time_ns, TrackEvent::Type type) {
  char* end = RoomInEvent(kPacketBytes);
  end = wire::Field(end, TrackEvent::kCategoryIidsFieldNumber, label.category);
  end = wire::Field(end, TrackEvent::kTypeFieldNumber, type);
  end = wire::Field(end, TrackEvent::kNameIidFieldNumber, label.name);
  end = wire::Field(end, TrackEvent::kTrackUuidFieldNumber, track);
  const size_t event_size = end - event_.data();
  event_size_ = 0;

  // A message's fields may come in any order, and of two with one number the later counts.
  std::string texts;
  if (new_texts_.has_packet()) {
    texts = new_texts_.packet().SerializeAsString();
    new_texts_.Clear();
  }
  constexpr size_t kFixedBytes = 6;  // Four tags, the flags and the sequence's id.
  const size_t packet_size = kFixedBytes + wire::Output::VarintSize64(time_ns) +
                             wire::Output::VarintSize64(event_size) + event_size + texts.size();
  char* at = output_.Reserve(kPacketBytes + packet_size);
  at = wire::Field(at, perfetto::Trace::kPacketFieldNumber, packet_size, wire::kSized);
  at = wire::Field(at, Packet::kTimestampFieldNumber, time_ns);
  at = wire::Field(at, Packet::kTrustedPacketSequenceIdFieldNumber, kSequenceId);
  at = wire::Field(at, Packet::kSequenceFlagsFieldNumber, Packet::NEEDS_INTERNED_DATA);
  at = wire::Field(at, Packet::kTrackEventFieldNumber, event_size, wire::kSized);
  at = std::copy_n(event_.data(), event_size, at);
  output_.Advance(std::copy(texts.begin(), texts.end(), at));
}

void PerfettoWriter::EndSlice(uint64_t track, int64_t time_ns) {
  WriteShortEvent(output_, track, time_ns, TrackEvent::SLICE_END, [](char* at) { return at; });
}

void PerfettoWriter::Sample(uint64_t track, int64_t time_ns, const StatValue& value) {
  WriteShortEvent(output_, track, time_ns, TrackEvent::COUNTER, [&](char* at) {
    return value.kind == StatKind::kInt64
               ? wire::Field(at, TrackEvent::kCounterValueFieldNumber, value.bits)
               : wire::Fixed(at, TrackEvent::kDoubleCounterValueFieldNumber,
                             std::bit_cast<uint64_t>(value.AsDouble()));
  });
}

void PerfettoWriter::Write(perfetto::Trace& trace) {
  trace.mutable_packet()->set_trusted_packet_sequence_id(kSequenceId);
  output_.Write(trace.SerializeAsString());
}

}  // namespace planetrace
