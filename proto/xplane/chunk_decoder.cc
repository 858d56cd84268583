// The generated class parses a chunk's tables. Its columns are most of its bytes, and are read
// where they lie: the generated class would first copy each into an array, which takes as long as
// all the rest.
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/chunk.pb.h"
#include "proto/xplane/chunk_codec.h"
#include "proto/xplane/chunk_columns.h"
#include "proto/xplane/compression.h"
#include "proto/xplane/stack_table_codec.h"
#include "proto/xplane/varint_reader.h"

namespace planetrace {
namespace {

using Encoded = v1::EncodedChunk;

bool IsStat(const Chunk& chunk, uint32_t key, uint32_t kind) {
  return key < chunk.strings.size() && kind <= static_cast<uint32_t>(StatKind::kOccurrences);
}

absl::Status DecodeStats(const google::protobuf::RepeatedPtrField<Encoded::Stat>& in,
                         const Chunk& chunk, std::vector<Stat>& stats) {
  for (const Encoded::Stat& stat : in) {
    const auto kind = static_cast<StatKind>(stat.kind());
    if (!IsStat(chunk, stat.key(), stat.kind()) ||
        (IndexesStrings(kind) && stat.bits() >= chunk.strings.size())) {
      return MalformedChunk("a stat is out of range");
    }
    stats.push_back({stat.key(), kind, stat.bits()});
  }
  return absl::OkStatus();
}

absl::Status DecodeTables(Encoded& in, Chunk& chunk) {
  chunk.plane_id = in.plane_id();
  chunk.plane_name = ValidUtf8(in.plane_name());
  chunk.strings.reserve(in.strings_size());
  for (std::string& text : *in.mutable_strings()) chunk.strings.push_back(std::move(text));
  RETURN_IF_ERROR(DecodeStats(in.plane_stats(), chunk, chunk.plane_stats));
  for (const Encoded::StatMetadata& metadata : in.stat_metadata()) {
    if (metadata.string() >= chunk.strings.size()) return MalformedChunk("a stat has no name");
    chunk.stat_metadata.push_back(
        {metadata.string(), metadata.id(), ValidUtf8(metadata.description())});
  }
  chunk.types.reserve(in.types_size());
  for (const Encoded::EventType& encoded : in.types()) {
    EventType& type = chunk.types.emplace_back();
    type.name = ValidUtf8(encoded.name());
    type.display_name = ValidUtf8(encoded.display_name());
    type.metadata = encoded.metadata();
    if (encoded.has_id()) type.id = encoded.id();
    RETURN_IF_ERROR(DecodeStats(encoded.stats(), chunk, type.stats));
    type.child_ids.assign(encoded.child_ids().begin(), encoded.child_ids().end());
  }
  for (const Encoded::Shape& encoded : in.shapes()) {
    Shape& shape = chunk.shapes.emplace_back();
    for (int i = 0; i < encoded.keys_size(); ++i) {
      if (i >= encoded.kinds_size() || !IsStat(chunk, encoded.keys(i), encoded.kinds(i))) {
        return MalformedChunk("a shape is out of range");
      }
      shape.push_back({encoded.keys(i), static_cast<StatKind>(encoded.kinds(i))});
    }
  }
  return absl::OkStatus();
}

// The bytes of the packed fields.
struct PackedColumns {
  absl::string_view types, shapes, starts, durations, values;

  // Null if the field is no column.
  absl::string_view* OfField(int number) {
    switch (number) {
      case Encoded::kTypeColumnFieldNumber:
        return &types;
      case Encoded::kShapeColumnFieldNumber:
        return &shapes;
      case Encoded::kStartColumnFieldNumber:
        return &starts;
      case Encoded::kDurationColumnFieldNumber:
        return &durations;
      case Encoded::kValueColumnFieldNumber:
        return &values;
      default:
        return nullptr;
    }
  }
};

// Finds the columns, and parses all other fields into `tables`.
bool ParseAroundColumns(absl::string_view message, Encoded& tables, PackedColumns& columns) {
  using google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(message.data()),
                                               static_cast<int>(message.size()));
  const auto position = [&] { return static_cast<size_t>(input.CurrentPosition()); };
  std::string other_fields;
  while (position() < message.size()) {
    const size_t field_at = position();
    const uint32_t tag = input.ReadTag();
    absl::string_view* column = columns.OfField(WireFormatLite::GetTagFieldNumber(tag));
    if (column == nullptr) {
      if (!WireFormatLite::SkipField(&input, tag)) return false;
      other_fields.append(message.data() + field_at, position() - field_at);
      continue;
    }
    int size = 0;
    if (WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED ||
        !input.ReadVarintSizeAsInt(&size) || !input.Skip(size)) {
      return false;
    }
    *column = message.substr(position() - size, size);
  }
  return tables.ParseFromString(other_fields);
}

absl::Status DecodeRows(const Encoded& in, const PackedColumns& columns, Chunk& chunk,
                        std::vector<uint32_t>& rows_of_shape) {
  size_t rows = 0;
  for (const Encoded::Run& run : in.runs()) rows += run.rows();
  for (const auto column : {columns.types, columns.shapes, columns.starts, columns.durations}) {
    if (rows > kMaxChunkRows || !VarintReader::Holds(column, rows)) {
      return MalformedChunk("its columns differ in length");
    }
  }
  if (in.time_unit_ps() <= 0) return MalformedChunk("it has no time unit");
  const auto unit = static_cast<uint64_t>(in.time_unit_ps());
  VarintReader types(columns.types);
  VarintReader shapes(columns.shapes);
  VarintReader starts(columns.starts);
  VarintReader durations(columns.durations);
  const size_t type_count = chunk.types.size();
  const size_t shape_count = chunk.shapes.size();
  std::vector<uint32_t> last_shape(type_count);
  uint32_t values_at = 0;
  chunk.runs.reserve(in.runs_size());
  for (const Encoded::Run& encoded : in.runs()) {
    Run& run = chunk.runs.emplace_back();
    run.line = {encoded.id(),
                static_cast<LineKind>(encoded.kind()),
                ValidUtf8(encoded.name()),
                encoded.timestamp_ns(),
                encoded.display_id(),
                ValidUtf8(encoded.display_name()),
                encoded.duration_ps()};
    run.rows.reserve(encoded.rows());
    auto start = static_cast<uint64_t>(-kMaxRowTimePs / in.time_unit_ps());
    uint64_t duration = 0;
    for (uint32_t left = encoded.rows(); left > 0; --left) {
      const uint64_t type = types.NextSmall();
      if (type >= type_count) return MalformedChunk("an event has no type");
      if (const uint64_t changed = shapes.NextSmall()) last_shape[type] = changed - 1;
      const uint32_t shape = last_shape[type];
      if (shape >= shape_count) return MalformedChunk("an event has no shape");
      ++rows_of_shape[shape];
      const uint64_t gap = starts.Next();
      start += (~gap & 1) * duration + (gap >> 1);
      duration = durations.Next();
      Row& row = run.rows.emplace_back();
      row.start_ps = static_cast<int64_t>(start * unit);
      row.duration_ps = static_cast<int64_t>(duration * unit);
      row.type = type;
      row.shape = shape;
      row.values_at = values_at;
      if (!HasStorableTimes(row)) return MalformedChunk("a time is out of range");
      values_at += chunk.shapes[shape].size();
    }
  }
  return absl::OkStatus();
}

// The part of the value column that belongs to one position of one shape.
struct SlotColumn {
  VarintReader residuals;
  uint64_t max_value = UINT64_MAX;
  StatKind kind = StatKind::kNone;
};

// The values of some earlier row, from which a row's are predicted.
struct EarlierValues {
  const SlotColumn* slots = nullptr;  // Of its shape.
  const uint64_t* values = nullptr;
};

absl::Status DecodeValues(absl::string_view column, const std::vector<uint32_t>& rows_of_shape,
                          Chunk& chunk) {
  size_t value_count = 0;
  size_t slot_count = 0;
  for (size_t i = 0; i < chunk.shapes.size(); ++i) {
    value_count += rows_of_shape[i] * chunk.shapes[i].size();
    slot_count += chunk.shapes[i].size();
  }
  if (!VarintReader::Holds(column, value_count)) {
    return MalformedChunk("its values do not fit its shapes");
  }
  const std::vector<uint64_t> zeros(slot_count);
  std::vector<SlotColumn> slots;
  slots.reserve(slot_count);  // The two below point into it.
  std::vector<std::span<SlotColumn>> slots_of_shape;
  slots_of_shape.reserve(chunk.shapes.size());
  VarintReader rest(column);
  for (size_t i = 0; i < chunk.shapes.size(); ++i) {
    for (const StatSlot& slot : chunk.shapes[i]) {
      // There is a string, since the slot's key is one.
      const uint64_t max_value = IndexesStrings(slot.kind) ? chunk.strings.size() - 1 : UINT64_MAX;
      slots.push_back({rest, max_value, slot.kind});
      rest.Skip(rows_of_shape[i]);
    }
    slots_of_shape.push_back(std::span(slots).last(chunk.shapes[i].size()));
  }
  std::vector<EarlierValues> of_type(chunk.types.size());
  std::vector<const uint64_t*> of_shape(chunk.shapes.size(), zeros.data());

  chunk.values.resize(value_count);
  uint64_t* out = chunk.values.data();
  std::vector<bool> is_checked(chunk.strings.size());
  for (const Run& run : chunk.runs) {
    for (const Row& row : run.rows) {
      const std::span<SlotColumn> own = slots_of_shape[row.shape];
      if (own.empty()) continue;
      EarlierValues& type = of_type[row.type];
      const uint64_t* predicted = type.slots == own.data() ? type.values : of_shape[row.shape];
      type.slots = own.data();
      type.values = of_shape[row.shape] = out;
      for (SlotColumn& slot : own) {
        const uint64_t zigzag = slot.residuals.NextSmall();
        const uint64_t value = FromResidual(slot.kind, (zigzag >> 1) ^ -(zigzag & 1), *predicted++);
        if (value > slot.max_value) return MalformedChunk("a text value is out of range");
        if (slot.kind == StatKind::kString && !is_checked[value]) [[unlikely]] {
          is_checked[value] = true;
          chunk.strings[value] = ValidUtf8(chunk.strings[value]);
        }
        *out++ = value;
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Chunk> DecodeChunk(absl::string_view bytes) {
  ASSIGN_OR_RETURN(std::string plain, Decompress(bytes));
  plain.append(VarintReader::kPadding, '\0');
  const absl::string_view message(plain.data(), plain.size() - VarintReader::kPadding);
  thread_local Encoded tables;  // It keeps its room from one chunk to the next.
  PackedColumns columns;
  if (!ParseAroundColumns(message, tables, columns)) return MalformedChunk("it does not parse");
  Chunk chunk;
  RETURN_IF_ERROR(DecodeTables(tables, chunk));
  ASSIGN_OR_RETURN(chunk.stacks, DecodeStackTable(tables.stacks()));
  std::vector<uint32_t> rows_of_shape(chunk.shapes.size());
  RETURN_IF_ERROR(DecodeRows(tables, columns, chunk, rows_of_shape));
  RETURN_IF_ERROR(DecodeValues(columns.values, rows_of_shape, chunk));
  return chunk;
}

}  // namespace planetrace
