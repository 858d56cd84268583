#include "server/convert/slice.h"

#include <cmath>

#include "proto/xplane/sample.h"
#include "proto/xplane/stack_table_builder.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

// Copies rows from one chunk into a builder, with the names and texts that they use.
class RowCopier {
 public:
  RowCopier(const Chunk& from, Selection selection, ChunkBuilder& to)
      : from_(from),
        selection_(selection),
        to_(to),
        types_(from.types.size(), kNotCopied),
        strings_(from.strings.size(), kNotCopied) {}

  Stat Copy(const Stat& stat) {
    const uint32_t key = CopyString(stat.key);
    return {key, stat.kind, IndexesStrings(stat.kind) ? CopyString(stat.bits) : stat.bits};
  }

  // Without its times. `cut` is empty, or says which ends the window has cut off.
  Row Copy(const Row& row, absl::string_view cut) {
    stats_.clear();
    uint32_t at = row.values_at;
    for (const StatSlot& slot : from_.shapes[row.shape]) {
      const Stat stat{slot.key, slot.kind, from_.values[at++]};
      if (selection_.Omits(Selection::NeedsOf(row), from_.strings[stat.key])) continue;
      if (cut.empty() || !IsOutdatedBy(cut, from_.Resolve(stat))) stats_.push_back(Copy(stat));
    }
    if (!cut.empty()) stats_.push_back(to_.StatOf({stat::kCut, StatValue::Text(cut)}));
    uint32_t& type = types_[row.type];
    if (type == kNotCopied) type = to_.TypeOf(from_.types[row.type].name);
    return to_.MakeRow(type, stats_);
  }

 private:
  static constexpr uint32_t kNotCopied = ~0U;

  // How a row ended is of no interest to a window that closed before it did.
  static bool IsOutdatedBy(absl::string_view cut, const NamedStat& stat) {
    if (stat.key != stat::kCut) return false;
    if (stat.value.text == kCutAtStart) return cut != kCutAtStop;
    const absl::string_view why = stat.value.text;
    return cut != kCutAtStart && (why == kCutAtExit || why == kCutByAbort || why == kCutByLoss);
  }

  uint32_t CopyString(size_t index) {
    uint32_t& copied = strings_[index];
    if (copied == kNotCopied) copied = to_.StringOf(from_.strings[index]);
    return copied;
  }

  const Chunk& from_;
  const Selection selection_;
  ChunkBuilder& to_;
  std::vector<uint32_t> types_;
  std::vector<uint32_t> strings_;
  std::vector<Stat> stats_;
};

// Copies rows of samples into a builder, with the stacks that they use.
class SampleCopier {
 public:
  SampleCopier(const Chunk& from, ChunkBuilder& to)
      : from_(from), to_(to), copied_(from.stacks.nodes.size() + 1) {}

  // Without its times. The copy keeps `kept_ps` of the row, and as many of its samples.
  Row Copy(const Row& row, int64_t kept_ps) {
    Sample sample = ReadSample(from_, row).value_or(Sample());
    uint32_t& stack = copied_[sample.stack];
    if (stack == 0) stack = stacks_.StackOf(from_.stacks.FramesOf(sample.stack));
    sample.stack = stack;
    if (kept_ps < row.duration_ps) {
      const double share = static_cast<double>(kept_ps) / static_cast<double>(row.duration_ps);
      sample.count = std::max(1L, std::lround(static_cast<double>(sample.count) * share));
    }
    return to_.MakeRow(NameOf(sample.activity), StatsOf(sample));
  }
  StackTable TakeStacks() { return stacks_.Finish(); }

 private:
  const Chunk& from_;
  ChunkBuilder& to_;
  StackTableBuilder stacks_;
  std::vector<uint32_t> copied_;  // By the stack's number in `from_`. 0 until it is copied.
};

absl::string_view CutOf(Span span, Window window) {
  const bool is_early = span.start_ns < window.start_ns;
  if (span.end_ns > window.stop_ns) return is_early ? kCutAtBoth : kCutAtStop;
  return is_early ? kCutAtStart : "";
}

}  // namespace

std::optional<Slice> Slice::For(const ConvertedChunk& converted, Selection selection,
                                Window window) {
  const Span extent = converted.extent;
  if (converted.only_for.value_or(selection) != selection || window.stop_ns < window.start_ns ||
      !window.Overlaps(extent) || converted.chunk.runs.empty()) {
    return std::nullopt;
  }
  return Slice{
      selection & converted.needs,
      {std::max(window.start_ns, extent.start_ns), std::min(window.stop_ns, extent.end_ns)}};
}

bool Slice::IsAllOf(const ConvertedChunk& converted) const {
  return *this == Slice{converted.needs, {converted.extent.start_ns, converted.extent.end_ns}};
}

Chunk Slice::CopyFrom(const Chunk& chunk) const {
  ChunkBuilder builder(chunk.plane_name, chunk.plane_id);
  RowCopier copier(chunk, selection, builder);
  SampleCopier sample_copier(chunk, builder);
  for (const Stat& stat : chunk.plane_stats)
    builder.chunk().plane_stats.push_back(copier.Copy(stat));
  for (const Run& run : chunk.runs) {
    const int64_t anchor_ns = run.line.timestamp_ns;
    std::optional<uint32_t> copied_run;
    for (const Row& row : run.rows) {
      const Span span{anchor_ns + row.start_ps / 1000, anchor_ns + row.end_ps() / 1000};
      if (!selection.Covers(Selection::NeedsOf(row)) || !window.Overlaps(span)) continue;
      const int64_t start_ps = (std::max(span.start_ns, window.start_ns) - anchor_ns) * 1000;
      const int64_t kept_ps = (std::min(span.end_ns, window.stop_ns) - anchor_ns) * 1000 - start_ps;
      Row copy = run.line.kind == LineKind::kSamples ? sample_copier.Copy(row, kept_ps)
                                                     : copier.Copy(row, CutOf(span, window));
      copy.start_ps = start_ps;
      copy.duration_ps = kept_ps;
      if (!copied_run) copied_run = builder.RunOf(run.line);
      builder.Append(*copied_run, copy);
    }
  }
  builder.chunk().stacks = sample_copier.TakeStacks();
  return builder.Finish();
}

}  // namespace planetrace
