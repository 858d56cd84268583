#include "client/export/perfetto_writer.h"

#include <algorithm>

namespace planetrace {
namespace {

constexpr size_t kMaxInternedBytes = 32 << 20;
constexpr size_t kPacketBufferBytes = 1 << 18;

}  // namespace

PerfettoWriter::PerfettoWriter(OutputFile& output, int64_t origin_ns) : output_(output) {
  perfetto::Trace trace;
  trace.mutable_packet()->set_sequence_flags(perfetto::Packet::INTERNED_DATA_CLEARED);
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

perfetto::TrackEvent& PerfettoWriter::NewEvent(absl::string_view name, absl::string_view category) {
  perfetto::Packet& packet = *event_.mutable_packet();
  packet.Clear();
  packet.set_sequence_flags(perfetto::Packet::NEEDS_INTERNED_DATA);
  if (tables_[kNames].bytes() + tables_[kKeys].bytes() + tables_[kValues].bytes() >
      kMaxInternedBytes) {
    for (StringInterner& table : tables_) table.Clear();
    ++generation_;
    packet.set_sequence_flags(packet.sequence_flags() | perfetto::Packet::INTERNED_DATA_CLEARED);
  }
  perfetto::TrackEvent& event = *packet.mutable_track_event();
  event.set_name_iid(Intern(kNames, name));
  event.add_category_iids(Intern(kCategories, category));
  return event;
}

uint64_t PerfettoWriter::Intern(Table table, absl::string_view text) {
  return tables_[table].Intern(text, [&] {
    perfetto::InternedData& data = *event_.mutable_packet()->mutable_interned_data();
    Entries* const entries[] = {data.mutable_event_categories(), data.mutable_event_names(),
                                data.mutable_debug_annotation_names(),
                                data.mutable_debug_annotation_string_values()};
    perfetto::InternedData::Entry& entry = *entries[table]->Add();
    entry.set_iid(tables_[table].size() + 1);
    entry.set_text(text.data(), text.size());
    return static_cast<uint32_t>(entry.iid());
  });
}

void PerfettoWriter::AddStat(const Chunk& chunk, const Stat& stat, std::vector<uint64_t>& ids) {
  // One string can be both a key and a value, so each table has half of its word.
  const auto id_of = [&](Table table, uint64_t string) {
    const int shift = table == kKeys ? 0 : 32;
    const auto cached = [&] { return static_cast<uint32_t>(ids[string] >> shift); };
    if (cached() == 0) ids[string] |= Intern(table, chunk.strings[string]) << shift;
    return cached();
  };
  perfetto::DebugAnnotation& annotation =
      *event_.mutable_packet()->mutable_track_event()->add_debug_annotations();
  annotation.set_name_iid(id_of(kKeys, stat.key));
  const StatValue value{stat.kind, stat.bits};
  if (value.is_text()) {
    annotation.set_string_value_iid(id_of(kValues, stat.bits));
  } else if (value.kind == StatKind::kDouble) {
    annotation.set_double_value(value.AsDouble());
  } else if (value.kind == StatKind::kUint64) {
    annotation.set_uint_value(value.bits);
  } else {
    annotation.set_int_value(value.AsInt());
  }
}

void PerfettoWriter::AddStat(const NamedStat& stat) {
  perfetto::DebugAnnotation& annotation =
      *event_.mutable_packet()->mutable_track_event()->add_debug_annotations();
  annotation.set_name_iid(Intern(kKeys, stat.key));
  if (stat.value.is_text()) {
    annotation.set_string_value_iid(Intern(kValues, stat.value.text));
  } else {
    annotation.set_int_value(stat.value.AsInt());
  }
}

void PerfettoWriter::Emit(uint64_t track, int64_t time_ns, perfetto::TrackEvent::Type type) {
  WriteEvent(event_, track, time_ns, type);
}

void PerfettoWriter::EndSlice(uint64_t track, int64_t time_ns) {
  bare_event_.Clear();
  WriteEvent(bare_event_, track, time_ns, perfetto::TrackEvent::SLICE_END);
}

void PerfettoWriter::Sample(uint64_t track, int64_t time_ns, const StatValue& value) {
  bare_event_.Clear();
  perfetto::TrackEvent& event = *bare_event_.mutable_packet()->mutable_track_event();
  if (value.kind == StatKind::kInt64) {
    event.set_counter_value(value.AsInt());
  } else {
    event.set_double_counter_value(value.AsDouble());
  }
  WriteEvent(bare_event_, track, time_ns, perfetto::TrackEvent::COUNTER);
}

void PerfettoWriter::WriteEvent(perfetto::Trace& trace, uint64_t track, int64_t time_ns,
                                perfetto::TrackEvent::Type type) {
  perfetto::Packet& packet = *trace.mutable_packet();
  packet.set_timestamp(time_ns);
  packet.mutable_track_event()->set_track_uuid(track);
  packet.mutable_track_event()->set_type(type);
  Write(trace);
}

void PerfettoWriter::Write(perfetto::Trace& trace) {
  trace.mutable_packet()->set_trusted_packet_sequence_id(1);
  trace.AppendToString(&buffer_);
  if (buffer_.size() >= kPacketBufferBytes) Flush();
}

void PerfettoWriter::Flush() {
  output_.Write(buffer_);
  buffer_.clear();
}

}  // namespace planetrace
