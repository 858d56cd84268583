// An event as the scan sees it: names and stats are looked up once a chunk, not once an event.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "client/scan/profile.h"
#include "client/session/event_stream.h"

namespace planetrace::report {

// The stats that matter to a report.
enum Field : uint8_t {
  kRootField,
  kStepField,
  kCutField,
  kCorrelationField,
  kSequenceField,
  kTorchThreadField,
  kForwardThreadField,
  kCommunicatorField,
  kCommunicatorSizeField,
  kCollectiveField,
  kCollectiveSequenceField,
  kTfOpField,
  kHloOpField,
  kXlaNameField,
  kCopyField,
  kGraphField,
  kAggregateField,
  kFieldCount,
};

// Where in an event's stats each field is.
using FieldSlots = std::array<uint32_t, kFieldCount>;

struct Sighting : Interval {
  int64_t selected_ps = 0;  // How much of it lies in the selected time.
  bool is_selected = false;
  NameId name = kNoName;
  Kind device_kind = Kind::kCompute;  // What its name says, if it is a device event.
  uint32_t fields = 0;                // A bit for each Field that it has.
  const FieldSlots* slots = nullptr;
  const Event* event = nullptr;

  bool Has(Field field) const { return (fields >> field & 1) != 0; }
  // These need Has(field).
  uint64_t Bits(Field field) const {
    return event->source->chunk.values[event->row->values_at + (*slots)[field]];
  }
  StatKind KindOf(Field field) const {
    return event->source->chunk.shapes[event->row->shape][(*slots)[field]].kind;
  }
  int64_t Int(Field field) const { return StatValue{KindOf(field), Bits(field)}.AsInt(); }
};

// It keeps its notes in the stream's memos.
class SightingReader {
 public:
  SightingReader(Names& names, const Interval& selected) : names_(names), selected_(selected) {}

  Sighting Read(const Event& event) {
    uint64_t& type = event.source->type_memo[event.row->type];
    if (type == 0) type = NoteType(event);
    uint64_t& shape = event.source->shape_memo[event.row->shape];
    if (shape == 0) shape = NoteShape(event.source->chunk, event.row->shape);
    const int64_t end_ps = event.end_ps();
    return {{event.start_ps, end_ps},
            selected_.OverlapPs(event.start_ps, end_ps),
            end_ps > selected_.start_ps || event.start_ps >= selected_.start_ps,
            static_cast<NameId>(type),
            static_cast<Kind>(type >> 32),
            static_cast<uint32_t>(shape),
            &layouts_[(shape >> 32) - 1],
            &event};
  }

  // kNoName if the event lacks the field or it is no text.
  NameId TextOf(const Sighting& sighting, Field field);

  const Interval& selected() const { return selected_; }

 private:
  uint64_t NoteType(const Event& event);
  uint64_t NoteShape(const Chunk& chunk, uint32_t shape);

  Names& names_;
  Interval selected_;
  absl::flat_hash_map<NameId, Kind> device_kinds_;
  std::vector<FieldSlots> layouts_;
  std::map<FieldSlots, uint64_t> layout_numbers_;
};

}  // namespace planetrace::report
