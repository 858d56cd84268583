#pragma once

#include <span>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "proto/xplane/stack_table.h"

namespace planetrace {

// Gives equal stacks the same number. Any text is made valid UTF-8.
class StackTableBuilder {
 public:
  // The stack in which `caller` has called `frame`.
  uint32_t Push(uint32_t caller, const StackFrame& frame);
  // `frames` has the outermost first.
  uint32_t StackOf(std::span<const StackFrame> frames);

  const StackTable& table() const { return table_; }
  // About how much memory the table takes.
  size_t bytes() const;
  // Hands the table over, and starts an empty one.
  StackTable Finish();

 private:
  uint32_t TextOf(absl::string_view text);

  StackTable table_;
  size_t text_bytes_ = 0;
  absl::flat_hash_map<std::string, uint32_t> texts_;
  absl::flat_hash_map<std::tuple<FrameKind, uint32_t, uint32_t, int32_t, int32_t>, uint32_t>
      frames_;
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, uint32_t> stacks_;
};

}  // namespace planetrace
