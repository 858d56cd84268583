#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/xplane/chunk.h"
#include "proto/xplane/string_interner.h"

namespace planetrace {

// Builds chunks of one plane. Callers speak of names and values; any text is made valid UTF-8.
//
//   ChunkBuilder builder(kHostPlane);
//   const uint32_t run = builder.RunOf({.id = tid, .kind = LineKind::kScopes});
//   builder.Add(run, start_ps, duration_ps, "load", {{"bytes", StatValue::Int(4)}});
//   if (builder.IsFull()) Write(builder.Finish());
//
// Every index that it returns is valid until Finish().
class ChunkBuilder {
 public:
  static constexpr size_t kMaxRows = 1 << 16;
  static constexpr size_t kMaxValues = 1 << 19;
  static constexpr size_t kMaxTableBytes = 4 << 20;

  explicit ChunkBuilder(absl::string_view plane_name, int64_t plane_id = 0);

  uint32_t StringOf(absl::string_view text);
  uint32_t TypeOf(absl::string_view name);
  // The run of that line's id and kind. The other fields count only the first time.
  uint32_t RunOf(const LineInfo& line);
  Stat StatOf(const NamedStat& stat);

  // Adds entries that are not looked up by name.
  uint32_t AddString(std::string bytes);
  uint32_t AddType(EventType type);

  // A row of that type with those stats. Rows made once can be appended many times.
  Row MakeRow(uint32_t type, std::span<const Stat> stats);
  Row MakeRow(absl::string_view name, std::span<const NamedStat> stats);

  // Returns the row's index in its run.
  uint32_t Append(uint32_t run, const Row& row) {
    std::vector<Row>& rows = chunk_.runs[run].rows;
    rows.push_back(row);
    ++row_count_;
    return static_cast<uint32_t>(rows.size() - 1);
  }
  uint32_t Add(uint32_t run, int64_t start_ps, int64_t duration_ps, absl::string_view name,
               const std::vector<NamedStat>& stats = {});
  void AddPlaneStat(const NamedStat& stat) { chunk_.plane_stats.push_back(StatOf(stat)); }

  // The chunk so far. Rows are in the order of Append.
  Chunk& chunk() { return chunk_; }
  size_t row_count() const { return row_count_; }
  // 1 or more when the chunk is full, by whichever of the limits is nearest.
  double Fullness() const {
    return std::max({static_cast<double>(row_count_) / kMaxRows,
                     static_cast<double>(chunk_.values.size()) / kMaxValues,
                     static_cast<double>(table_bytes_) / kMaxTableBytes});
  }
  bool IsFull() const {
    return row_count_ >= kMaxRows || chunk_.values.size() >= kMaxValues ||
           table_bytes_ >= kMaxTableBytes;
  }

  // Sorts each run, hands the chunk over, and starts an empty one for the same plane.
  Chunk Finish();

 private:
  uint32_t ShapeOf(std::span<const Stat> stats);

  Chunk chunk_;
  StringInterner strings_;
  StringInterner types_;
  StringInterner shapes_;
  absl::flat_hash_map<std::pair<int64_t, LineKind>, uint32_t> runs_;
  std::vector<uint32_t> last_shape_of_type_;
  std::vector<Stat> scratch_stats_;
  size_t row_count_ = 0;
  size_t table_bytes_ = 0;
};

}  // namespace planetrace
