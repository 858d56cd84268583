// Turns a chunk's row into an event that is cheap to ask questions of.
//
// A row names its event by an index into the chunk's types, and its stats by an index into the
// chunk's shapes. Comparing those strings for every row would be slow. So the decoder looks at each
// type and each shape once, and caches the result in the chunk's memos: for a type its NameId, and
// for a shape which of the stats below it has, and where.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "proto/analysis/interval.h"
#include "proto/analysis/names.h"
#include "proto/xplane/chunk_memos.h"

namespace planetrace::analysis {

// The stats that analyses read. proto/xplane/vocabulary.h describes them.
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
  kCopyField,  // The details of a memcpy or a memset.
  kGraphField,
  kAggregateField,  // The event stands for many others, and has no place in time.
  kFieldCount,
};

// The position of each field among the stats of one shape.
using FieldPositions = std::array<uint32_t, kFieldCount>;

// It points into its chunk and its decoder, and is valid until the decoder's next Decode.
struct DecodedEvent : Interval {
  // The caller selects a stretch of time, as `report --from --to` does. These say how much of the
  // event lies within it, and whether any does. An event of no length can be selected too.
  int64_t selected_ps = 0;
  bool is_selected = false;

  NameId name = kNoName;
  DeviceWorkKind kind_by_name = DeviceWorkKind::kCompute;
  uint32_t fields = 0;  // A bit for each Field that it has.
  const FieldPositions* positions = nullptr;
  const Chunk* chunk = nullptr;
  const Row* row = nullptr;
  ChunkMemos* memos = nullptr;

  bool Has(Field field) const { return (fields >> field & 1) != 0; }

  // These three need Has(field).
  uint64_t Bits(Field field) const { return chunk->values[row->values_at + (*positions)[field]]; }
  StatKind KindOf(Field field) const { return chunk->shapes[row->shape][(*positions)[field]].kind; }
  int64_t Int(Field field) const {
    if (KindOf(field) != StatKind::kDouble) return static_cast<int64_t>(Bits(field));
    return StatValue{StatKind::kDouble, Bits(field)}.AsInt();
  }

  // Only for an event on a device.
  DeviceWorkKind device_kind() const {
    return Has(kCopyField) ? DeviceWorkKind::kCopy : kind_by_name;
  }

  // Calls `visit(NamedStat)` for all of its stats, not only the fields. This is the slow way.
  template <typename Visitor>
  void ForEachStat(Visitor&& visit) const {
    chunk->ForEachStat(*row, visit);
  }
};

class EventDecoder {
 public:
  EventDecoder(Names& names, const Interval& selected) : names_(names), selected_(selected) {}

  // `time` is the row's place on the timeline, and must begin before the selected time ends. No
  // other reader may have written to `memos`.
  [[gnu::always_inline]] DecodedEvent Decode(const Chunk& chunk, ChunkMemos& memos, const Row& row,
                                             const Interval& time) {
    uint64_t& type = memos.type_memo[row.type];
    if (type == 0) type = MemoOfType(chunk, row.type);
    uint64_t& shape = memos.shape_memo[row.shape];
    if (shape == 0) shape = MemoOfShape(chunk, row.shape);
    return {time,
            selected_.OverlapPs(time.start_ps, time.end_ps),
            time.end_ps > selected_.start_ps || time.start_ps >= selected_.start_ps,
            static_cast<NameId>(type),
            static_cast<DeviceWorkKind>(type >> 32),
            static_cast<uint32_t>(shape),
            &layouts_[(shape >> 32) - 1],
            &chunk,
            &row,
            &memos};
  }

  // Returns kNoName if the event lacks the field, or if it is no text.
  NameId TextOf(const DecodedEvent& event, Field field);

  Interval SelectedPartOf(const DecodedEvent& event) const {
    const int64_t start_ps = std::max(event.start_ps, selected_.start_ps);
    return {start_ps, start_ps + event.selected_ps};
  }

  const Interval& selected() const { return selected_; }
  Names& names() const { return names_; }

 private:
  // The low half is the NameId, and the high half the DeviceWorkKind.
  uint64_t MemoOfType(const Chunk& chunk, uint32_t type);
  // The low half is DecodedEvent::fields, and the high half counts from 1 into `layouts_`.
  uint64_t MemoOfShape(const Chunk& chunk, uint32_t shape);

  Names& names_;
  Interval selected_;
  std::vector<FieldPositions> layouts_;
  std::map<FieldPositions, uint64_t> layout_numbers_;
};

}  // namespace planetrace::analysis
