#pragma once

#include <cstdint>
#include <vector>

#include "absl/strings/string_view.h"

namespace planetrace {

// Which line each instruction of a Python code object is on.
class LineTable {
 public:
  LineTable() = default;
  // `table` is the object's co_linetable in CPython 3.`minor`. It may be cut short, or be garbage.
  LineTable(int minor, int32_t first_line, absl::string_view table);

  // `offset` is in bytes. The function's first line before its first instruction, the line before
  // for an instruction that has none, and 0 past the table's end.
  int32_t LineAt(int32_t offset) const;
  size_t bytes() const { return ranges_.capacity() * sizeof(Range); }

 private:
  struct Range {
    int32_t end;  // The offset after its last instruction.
    int32_t line;
  };

  void Append(int32_t bytes, int64_t line);
  void ReadPairs(absl::string_view table);
  void ReadLocations(absl::string_view table);

  int32_t first_line_ = 0;
  std::vector<Range> ranges_;
};

}  // namespace planetrace
