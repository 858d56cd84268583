#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "proto/xplane.pb.h"
#include "proto/xplane/chunk_builder.h"

namespace planetrace {

// A plane's metadata tables, wherever they are kept. An id that the plane does not define has an
// entry with no name. A result lasts until the next call of the same method.
class PlaneMetadata {
 public:
  virtual ~PlaneMetadata() = default;
  virtual const tensorflow::profiler::XStatMetadata& StatOf(int64_t id) = 0;
  virtual const tensorflow::profiler::XEventMetadata& TypeOf(int64_t id) = 0;
};

// Cuts a plain XPlane into chunks, event by event, so that the plane need not be in memory.
class PlaneSplitter {
 public:
  // Of `head`, only the id, the name and the stats are read. `take` must outlive the splitter.
  PlaneSplitter(const tensorflow::profiler::XPlane& head, PlaneMetadata& metadata,
                absl::FunctionRef<absl::Status(Chunk)> take);

  // Keeps metadata even if no event uses it.
  absl::Status KeepStat(int64_t id);
  absl::Status KeepType(int64_t id);

  // Returns the line's index. Its events are not read.
  size_t AddLine(const tensorflow::profiler::XLine& line);
  absl::Status AddEvent(size_t line, const tensorflow::profiler::XEvent& event);

  absl::Status Finish() { return take_(builder_.Finish()); }

 private:
  struct Line {
    LineInfo info;
    uint32_t run = 0;
    uint64_t chunk = 0;  // The number of the chunk in which `run` is valid.
  };

  absl::Status FlushIfFull();
  void StartRun(Line& line);
  uint32_t StringOf(int64_t id);
  uint32_t TypeOf(int64_t id);
  Stat StatOf(const tensorflow::profiler::XStat& stat);

  PlaneMetadata& metadata_;
  absl::FunctionRef<absl::Status(Chunk)> take_;
  ChunkBuilder builder_;
  uint64_t chunk_count_ = 0;
  std::vector<Line> lines_;
  absl::flat_hash_map<int64_t, uint32_t> strings_;
  absl::flat_hash_map<int64_t, uint32_t> types_;
  std::vector<Stat> stats_;
};

}  // namespace planetrace
