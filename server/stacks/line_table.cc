// CPython describes the two formats in Objects/lnotab_notes.txt (3.10) and, for later versions, in
// InternalDocs/code_objects.md.
#include "server/stacks/line_table.h"

#include <algorithm>

namespace planetrace {
namespace {

constexpr int64_t kNoLine = -1;
constexpr uint8_t kStartsEntry = 0x80;

// Six bits a byte, the lowest first. The lowest bit of the result is the sign.
int64_t SignedVarintAt(absl::string_view bytes) {
  constexpr uint8_t kGoesOn = 0x40;
  constexpr size_t kMostBytes = 6;
  int64_t value = 0;
  for (size_t i = 0; i < std::min(bytes.size(), kMostBytes); ++i) {
    if ((bytes[i] & kStartsEntry) != 0) break;
    value |= int64_t{bytes[i] & (kGoesOn - 1)} << 6 * i;
    if ((bytes[i] & kGoesOn) == 0) break;
  }
  return (value & 1) != 0 ? -(value >> 1) : value >> 1;
}

}  // namespace

LineTable::LineTable(int minor, int32_t first_line, absl::string_view table)
    : first_line_(first_line) {
  minor <= 10 ? ReadPairs(table) : ReadLocations(table);
  ranges_.shrink_to_fit();
}

void LineTable::Append(int32_t bytes, int64_t line) {
  if (bytes == 0) return;
  const Range last = ranges_.empty() ? Range{0, first_line_} : ranges_.back();
  // The compiler gives line 0 to what it puts in front of a module's code.
  const int32_t shown = line <= 0 || line > INT32_MAX ? last.line : static_cast<int32_t>(line);
  if (!ranges_.empty() && last.line == shown) ranges_.pop_back();
  ranges_.push_back({last.end + bytes, shown});
}

// Each pair is a range's length and the change of its line.
void LineTable::ReadPairs(absl::string_view table) {
  constexpr int8_t kLacksLine = -128;
  int64_t line = first_line_;
  for (size_t at = 0; at + 1 < table.size(); at += 2) {
    const auto change = static_cast<int8_t>(table[at + 1]);
    if (change != kLacksLine) line += change;
    Append(static_cast<uint8_t>(table[at]), change == kLacksLine ? kNoLine : line);
  }
}

// An entry's first byte has its form and how many instructions it covers. Its other bytes, which
// mostly hold columns, have their highest bit clear.
void LineTable::ReadLocations(absl::string_view table) {
  constexpr int kFirstOneLineForm = 10;  // It and the next two move on by 0, 1 and 2 lines.
  constexpr int kFirstVarintForm = 13;
  constexpr int kNoLocationForm = 15;
  constexpr int kInstructionBytes = 2;
  int64_t line = first_line_;
  for (size_t at = 0; at < table.size(); ++at) {
    const auto first = static_cast<uint8_t>(table[at]);
    if ((first & kStartsEntry) == 0) continue;
    const int form = first >> 3 & 15;
    if (form >= kFirstVarintForm && form != kNoLocationForm) {
      line += SignedVarintAt({table.data() + at + 1, table.size() - at - 1});
    } else if (form >= kFirstOneLineForm && form != kNoLocationForm) {
      line += form - kFirstOneLineForm;
    }
    Append(((first & 7) + 1) * kInstructionBytes, form == kNoLocationForm ? kNoLine : line);
  }
}

int32_t LineTable::LineAt(int32_t offset) const {
  if (offset < 0) return first_line_;
  const auto range = std::partition_point(ranges_.begin(), ranges_.end(),
                                          [offset](Range one) { return one.end <= offset; });
  return range == ranges_.end() ? 0 : range->line;
}

}  // namespace planetrace
