#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <memory>

#include "proto/chunk.pb.h"
#include "proto/xplane/chunk_codec.h"
#include "proto/xplane/chunk_columns.h"
#include "proto/xplane/compression.h"
#include "proto/xplane/stack_table_codec.h"

namespace planetrace {
namespace {

using google::protobuf::io::CodedOutputStream;
using Encoded = v1::EncodedChunk;

constexpr uint32_t kNoRow = UINT32_MAX;

// Finds the values that predict a row's, and where in the value column each of its stats goes.
class ValuePredictor {
 public:
  ValuePredictor(const Chunk& chunk, const std::vector<uint32_t>& rows_of_shape)
      : types_(chunk.types.size()), shapes_(chunk.shapes.size()) {
    for (size_t i = 0; i < shapes_.size(); ++i) {
      shapes_[i].next = column_size_;
      shapes_[i].stride = rows_of_shape[i];
      column_size_ += size_t{rows_of_shape[i]} * chunk.shapes[i].size();
    }
  }

  struct Place {
    size_t first;
    size_t stride;
    uint32_t predicted_at;  // In Chunk::values, or kNoRow.
  };
  Place Next(const Row& row) {
    OfType& type = types_[row.type];
    OfShape& shape = shapes_[row.shape];
    const Place place{shape.next++, shape.stride,
                      type.shape == row.shape ? type.values_at : shape.values_at};
    type = {row.shape, row.values_at};
    shape.values_at = row.values_at;
    return place;
  }
  size_t column_size() const { return column_size_; }

 private:
  struct OfType {
    uint32_t shape = kNoRow;
    uint32_t values_at = kNoRow;
  };
  struct OfShape {
    size_t next = 0;
    size_t stride = 0;
    uint32_t values_at = kNoRow;
  };
  std::vector<OfType> types_;
  std::vector<OfShape> shapes_;
  size_t column_size_ = 0;
};

void EncodeStats(const std::vector<Stat>& stats,
                 google::protobuf::RepeatedPtrField<Encoded::Stat>& out) {
  for (const Stat& stat : stats) {
    Encoded::Stat& encoded = *out.Add();
    encoded.set_key(stat.key);
    encoded.set_kind(static_cast<uint32_t>(stat.kind));
    encoded.set_bits(stat.bits);
  }
}

void EncodeTables(const Chunk& chunk, Encoded& out) {
  out.set_plane_id(chunk.plane_id);
  out.set_plane_name(chunk.plane_name);
  EncodeStats(chunk.plane_stats, *out.mutable_plane_stats());
  for (const std::string& text : chunk.strings) out.add_strings(text);
  for (const StatMetadata& metadata : chunk.stat_metadata) {
    Encoded::StatMetadata& encoded = *out.add_stat_metadata();
    encoded.set_string(metadata.string);
    encoded.set_id(metadata.id);
    encoded.set_description(metadata.description);
  }
  for (const EventType& type : chunk.types) {
    Encoded::EventType& encoded = *out.add_types();
    encoded.set_name(type.name);
    if (!type.display_name.empty()) encoded.set_display_name(type.display_name);
    if (!type.metadata.empty()) encoded.set_metadata(type.metadata);
    if (type.id) encoded.set_id(*type.id);
    EncodeStats(type.stats, *encoded.mutable_stats());
    encoded.mutable_child_ids()->Add(type.child_ids.begin(), type.child_ids.end());
  }
  for (const Shape& shape : chunk.shapes) {
    Encoded::Shape& encoded = *out.add_shapes();
    for (const StatSlot& slot : shape) {
      encoded.add_keys(slot.key);
      encoded.add_kinds(static_cast<uint32_t>(slot.kind));
    }
  }
  for (const Run& run : chunk.runs) {
    Encoded::Run& encoded = *out.add_runs();
    encoded.set_id(run.line.id);
    encoded.set_kind(static_cast<uint32_t>(run.line.kind));
    encoded.set_name(run.line.name);
    encoded.set_timestamp_ns(run.line.timestamp_ns);
    encoded.set_display_id(run.line.display_id);
    encoded.set_display_name(run.line.display_name);
    encoded.set_duration_ps(run.line.duration_ps);
    encoded.set_rows(run.rows.size());
  }
  if (!chunk.stacks.nodes.empty()) EncodeStackTable(chunk.stacks, *out.mutable_stacks());
}

// A packed field, encoded as it is filled. The generated class would make two more passes over it.
class PackedColumn {
 public:
  PackedColumn(int field, size_t max_count)
      : field_(field), bytes_(std::make_unique_for_overwrite<uint8_t[]>(max_count * 10)) {}

  void Add(uint64_t number) { end_ = CodedOutputStream::WriteVarint64ToArray(number, end_); }
  void AppendTo(std::string& message) const {
    if (end_ == bytes_.get()) return;
    google::protobuf::io::StringOutputStream stream(&message);
    CodedOutputStream output(&stream);
    output.WriteTag(field_ << 3 | 2);
    output.WriteVarint64(end_ - bytes_.get());
    output.WriteRaw(bytes_.get(), static_cast<int>(end_ - bytes_.get()));
  }

 private:
  int field_;
  std::unique_ptr<uint8_t[]> bytes_;
  uint8_t* end_ = bytes_.get();
};

// The unit is a template argument since division by a constant is several times faster.
template <int64_t kUnitPs>
std::string EncodeInUnits(const Chunk& chunk, const std::vector<uint32_t>& rows_of_shape) {
  Encoded out;
  EncodeTables(chunk, out);
  out.set_time_unit_ps(kUnitPs);
  ValuePredictor predictor(chunk, rows_of_shape);
  const size_t rows = chunk.RowCount();
  PackedColumn types(Encoded::kTypeColumnFieldNumber, rows);
  PackedColumn shapes(Encoded::kShapeColumnFieldNumber, rows);
  PackedColumn starts(Encoded::kStartColumnFieldNumber, rows);
  PackedColumn durations(Encoded::kDurationColumnFieldNumber, rows);
  out.mutable_value_column()->Resize(static_cast<int>(predictor.column_size()), 0);
  int64_t* values = out.mutable_value_column()->mutable_data();
  std::vector<uint32_t> last_shape(chunk.types.size());
  for (const Run& run : chunk.runs) {
    int64_t last_start = -kMaxRowTimePs / kUnitPs;
    int64_t last_end = last_start;
    for (const Row& row : run.rows) {
      types.Add(row.type);
      shapes.Add(std::exchange(last_shape[row.type], row.shape) == row.shape ? 0 : row.shape + 1);
      const int64_t start = row.start_ps / kUnitPs;
      const int64_t duration = row.duration_ps / kUnitPs;
      starts.Add(start >= last_end ? static_cast<uint64_t>(start - last_end) << 1
                                   : static_cast<uint64_t>(start - last_start) << 1 | 1);
      durations.Add(duration);
      last_start = start;
      last_end = start + duration;

      const Shape& shape = chunk.shapes[row.shape];
      if (shape.empty()) continue;
      const auto [first, stride, predicted_at] = predictor.Next(row);
      for (size_t i = 0; i < shape.size(); ++i) {
        const uint64_t predicted = predicted_at == kNoRow ? 0 : chunk.values[predicted_at + i];
        values[first + i * stride] = static_cast<int64_t>(
            Residual(shape[i].kind, chunk.values[row.values_at + i], predicted));
      }
    }
  }
  std::string plain = out.SerializeAsString();
  for (const PackedColumn* column : {&types, &shapes, &starts, &durations}) column->AppendTo(plain);
  return plain;
}

}  // namespace

absl::StatusOr<std::string> EncodeChunk(const Chunk& chunk) {
  std::vector<uint32_t> rows_of_shape(chunk.shapes.size());
  bool whole_ns = true;
  bool whole_us = true;
  for (const Run& run : chunk.runs) {
    for (const Row& row : run.rows) {
      if (!HasStorableTimes(row))
        return absl::OutOfRangeError("an event is over 26 days from its line");
      ++rows_of_shape[row.shape];
      whole_ns = whole_ns && row.start_ps % 1000 == 0 && row.duration_ps % 1000 == 0;
      whole_us = whole_us && row.start_ps % 1'000'000 == 0 && row.duration_ps % 1'000'000 == 0;
    }
  }
  const std::string plain = whole_us   ? EncodeInUnits<1'000'000>(chunk, rows_of_shape)
                            : whole_ns ? EncodeInUnits<1000>(chunk, rows_of_shape)
                                       : EncodeInUnits<1>(chunk, rows_of_shape);
  if (plain.size() > kMaxChunkBytes || chunk.RowCount() > kMaxChunkRows) return ChunkTooLarge();
  return Compress(plain);
}

}  // namespace planetrace
