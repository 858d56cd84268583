#pragma once

#include <optional>
#include <vector>

#include "proto/xplane/chunk_builder.h"
#include "proto/xplane/stack_table_builder.h"

namespace planetrace {

// Makes a chunk from some rows of another, each cut to a window. Its tables hold only what those
// rows use. The rows must be of planetrace's own recording, whose times are whole nanoseconds.
class ChunkCutter {
 public:
  explicit ChunkCutter(const Chunk& from);

  // Copies the part of the row between the two times, which it must overlap or touch. A row that
  // loses an end gets the stat `cut`, and a row of samples keeps its share of them.
  void Copy(const Run& run, const Row& row, int64_t start_ns, int64_t stop_ns,
            std::optional<absl::string_view> omitted_stat = std::nullopt);
  Chunk Finish();

 private:
  static constexpr uint32_t kNotCopied = ~0U;

  uint32_t CopyString(size_t index);
  Stat CopyStat(const Stat& stat);
  // These two leave the times unset.
  Row CopyEvent(const Row& row, absl::string_view cut,
                std::optional<absl::string_view> omitted_stat);
  Row CopySamples(const Row& row, int64_t kept_ps);

  const Chunk& from_;
  ChunkBuilder to_;
  StackTableBuilder stack_table_;
  // These three lead from an index in `from_` to that in the copy.
  std::vector<uint32_t> types_;
  std::vector<uint32_t> strings_;
  std::vector<uint32_t> stacks_;  // 0 until it is copied.
  std::vector<Stat> stats_;
  const Run* last_run_ = nullptr;
  uint32_t last_copied_run_ = 0;
};

}  // namespace planetrace
