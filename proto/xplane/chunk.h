// A chunk: part of one XPlane that stands alone, with its own tables of strings and event types.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/xplane/stack_table.h"

namespace planetrace {

// These numbers are stored in sessions.
enum class StatKind : uint8_t {
  kNone = 0,
  kDouble = 1,
  kUint64 = 2,
  kInt64 = 3,
  kString = 4,
  kBytes = 5,
  kRef = 6,  // Text that an XPlane stores once, as stat metadata.
  // Not a stat: the event is an aggregate, and this is its num_occurrences.
  kOccurrences = 7,
};

constexpr bool IndexesStrings(StatKind kind) {
  return kind == StatKind::kString || kind == StatKind::kBytes || kind == StatKind::kRef;
}

// What wrote a line. The lines of one thread share its id. These numbers are stored in sessions.
enum class LineKind : uint8_t {
  kImported = 0,  // From another tool's XPlane.
  kScopes = 1,    // The tracing API.
  kNvtx = 2,
  kCudaApi = 3,
  kTorch = 4,
  kPython = 5,
  kSteps = 6,   // Steps that a tracer found.
  kRanges = 7,  // Events that need not nest: start/end ranges, by the thread that started them.
  kStream = 8,
  kCounters = 9,  // Each event is a sample, with the stat `value`.
  kNccl = 10,
  kOverhead = 11,  // CUPTI's own work.
  kWaits = 12,     // A stream waiting for an event; overlaps that stream's work.
  kMemory = 13,    // Allocations and frees.
  kSamples = 14,   // Stack samples: see sample.h.
  kPhases = 15,    // The parts of a step, such as the backward pass.
  kPauses = 16,    // Garbage collections and compilations.
  kCollectives =
      17,        // Those of torch.distributed, by the thread that issued them. They need not nest.
  kFaults = 18,  // Of the machine: GPU errors, throttling, link errors and pressure.
};

// A stat outside any chunk. It does not own its text.
struct StatValue {
  StatKind kind = StatKind::kNone;
  uint64_t bits = 0;
  absl::string_view text;

  static StatValue Int(int64_t value) { return {StatKind::kInt64, static_cast<uint64_t>(value)}; }
  static StatValue Uint(uint64_t value) { return {StatKind::kUint64, value}; }
  static StatValue Double(double value) {
    return {StatKind::kDouble, std::bit_cast<uint64_t>(value)};
  }
  static StatValue Text(absl::string_view value) { return {StatKind::kRef, 0, value}; }

  bool is_text() const { return kind == StatKind::kString || kind == StatKind::kRef; }
  bool is_integer() const { return kind == StatKind::kInt64 || kind == StatKind::kUint64; }
  // Text reads as 0.
  int64_t AsInt() const;
  double AsDouble() const;
  std::string ToString() const;
};

struct NamedStat {
  absl::string_view key;
  StatValue value;
};

// A stat inside a chunk: `key`, and `bits` when it is text, index Chunk::strings.
struct Stat {
  uint32_t key = 0;
  StatKind kind = StatKind::kNone;
  uint64_t bits = 0;
};

struct StatSlot {
  uint32_t key = 0;
  StatKind kind = StatKind::kNone;
};

// The keys and kinds of an event's stats, in order. A key may repeat.
using Shape = std::vector<StatSlot>;

// The id and description that an imported plane gave to one of the strings.
struct StatMetadata {
  uint32_t string = 0;
  int64_t id = 0;
  std::string description;
};

struct EventType {
  std::string name;
  std::string display_name;
  std::string metadata;
  std::optional<int64_t> id;  // Imported planes keep theirs: XProf finds HLO programs by it.
  std::vector<Stat> stats;
  std::vector<int64_t> child_ids;
};

struct LineInfo {
  int64_t id = 0;
  LineKind kind = LineKind::kImported;
  std::string name;
  int64_t timestamp_ns = 0;
  int64_t display_id = 0;
  std::string display_name;
  int64_t duration_ps = 0;
};

struct Row {
  int64_t start_ps = 0;  // From the line's timestamp.
  int64_t duration_ps = 0;
  uint32_t type = 0;
  uint32_t shape = 0;
  uint32_t values_at = 0;  // Its stats' bits start here in Chunk::values.
  uint32_t tag = 0;        // For the use of whoever builds the chunk. It is not stored.

  int64_t end_ps() const { return start_ps + duration_ps; }
};

// By start, and parents before their children.
constexpr bool StartsBefore(const Row& a, const Row& b) {
  return a.start_ps != b.start_ps ? a.start_ps < b.start_ps : a.duration_ps > b.duration_ps;
}

// Some events of one line, sorted by start.
struct Run {
  LineInfo line;
  std::vector<Row> rows;
};

struct Chunk {
  int64_t plane_id = 0;
  std::string plane_name;
  std::vector<Stat> plane_stats;
  std::vector<std::string> strings;
  std::vector<StatMetadata> stat_metadata;
  std::vector<EventType> types;
  std::vector<Shape> shapes;
  std::vector<uint64_t> values;
  std::vector<Run> runs;
  StackTable stacks;  // Empty unless the chunk holds samples.

  size_t RowCount() const;

  StatValue ValueOf(StatKind kind, uint64_t bits) const {
    if (IndexesStrings(kind)) return {kind, 0, strings[bits]};
    return {kind, bits};
  }
  NamedStat Resolve(const Stat& stat) const {
    return {strings[stat.key], ValueOf(stat.kind, stat.bits)};
  }

  // Calls `visit(NamedStat)` for each of the row's own stats.
  template <typename Visitor>
  void ForEachStat(const Row& row, Visitor&& visit) const {
    uint32_t at = row.values_at;
    for (const StatSlot& slot : shapes[row.shape]) {
      const uint64_t bits = values[at++];
      if (slot.kind != StatKind::kOccurrences) visit(Resolve({slot.key, slot.kind, bits}));
    }
  }

  // The row's last stat of that name, or else its type's.
  std::optional<StatValue> FindStat(const Row& row, absl::string_view key) const;
};

}  // namespace planetrace
