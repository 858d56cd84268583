#include "proto/xplane/chunk_cutter.h"

#include <cmath>
#include <utility>

#include "proto/xplane/cuts.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

absl::string_view CutOf(bool loses_start, bool loses_end) {
  if (loses_end) return loses_start ? kCutAtBoth : kCutAtStop;
  return loses_start ? kCutAtStart : "";
}

// How a row ended is of no interest to a window that closed before it did.
bool IsOutdatedBy(absl::string_view cut, const NamedStat& stat) {
  if (stat.key != stat::kCut) return false;
  const absl::string_view why = stat.value.text;
  if (why == cut || (cut == kCutAtBoth && why == kCutAtStop)) return true;
  if (why == kCutAtStart) return cut != kCutAtStop;
  return cut != kCutAtStart && (why == kCutAtExit || why == kCutByAbort || why == kCutByLoss);
}

}  // namespace

ChunkCutter::ChunkCutter(const Chunk& from)
    : from_(from),
      to_(from.plane_name, from.plane_id),
      types_(from.types.size(), kNotCopied),
      strings_(from.strings.size(), kNotCopied),
      stacks_(from.stacks.nodes.size() + 1) {
  for (const Stat& stat : from.plane_stats) to_.chunk().plane_stats.push_back(CopyStat(stat));
}

uint32_t ChunkCutter::CopyString(size_t index) {
  uint32_t& copied = strings_[index];
  if (copied == kNotCopied) copied = to_.StringOf(from_.strings[index]);
  return copied;
}

Stat ChunkCutter::CopyStat(const Stat& stat) {
  const uint32_t key = CopyString(stat.key);
  return {key, stat.kind, IndexesStrings(stat.kind) ? CopyString(stat.bits) : stat.bits};
}

Row ChunkCutter::CopyEvent(const Row& row, absl::string_view cut,
                           std::optional<absl::string_view> omitted_stat) {
  stats_.clear();
  uint32_t at = row.values_at;
  for (const StatSlot& slot : from_.shapes[row.shape]) {
    const Stat stat{slot.key, slot.kind, from_.values[at++]};
    if (omitted_stat && *omitted_stat == from_.strings[stat.key]) continue;
    if (cut.empty() || !IsOutdatedBy(cut, from_.Resolve(stat))) stats_.push_back(CopyStat(stat));
  }
  if (!cut.empty()) stats_.push_back(to_.StatOf({stat::kCut, StatValue::Text(cut)}));
  uint32_t& type = types_[row.type];
  if (type == kNotCopied) type = to_.TypeOf(from_.types[row.type].name);
  return to_.MakeRow(type, stats_);
}

Row ChunkCutter::CopySamples(const Row& row, int64_t kept_ps) {
  Sample sample = ReadSample(from_, row).value_or(Sample());
  // Each node is copied once, however many stacks it is in.
  std::vector<uint32_t> uncopied;
  for (uint32_t node = sample.stack; node != 0 && stacks_[node] == 0;
       node = from_.stacks.CallerOf(node)) {
    uncopied.push_back(node);
  }
  for (auto node = uncopied.rbegin(); node != uncopied.rend(); ++node) {
    stacks_[*node] =
        stack_table_.Push(stacks_[from_.stacks.CallerOf(*node)], from_.stacks.InnermostOf(*node));
  }
  sample.stack = stacks_[sample.stack];
  if (kept_ps < row.duration_ps) {
    const double share = static_cast<double>(kept_ps) / static_cast<double>(row.duration_ps);
    sample.count = std::max(1L, std::lround(static_cast<double>(sample.count) * share));
  }
  return to_.MakeRow(NameOf(sample.activity), StatsOf(sample));
}

void ChunkCutter::Copy(const Run& run, const Row& row, int64_t start_ns, int64_t stop_ns,
                       std::optional<absl::string_view> omitted_stat) {
  const int64_t anchor_ns = run.line.timestamp_ns;
  const int64_t row_start_ns = anchor_ns + row.start_ps / 1000;
  const int64_t row_end_ns = anchor_ns + row.end_ps() / 1000;
  const int64_t start_ps = (std::max(row_start_ns, start_ns) - anchor_ns) * 1000;
  const int64_t kept_ps = (std::min(row_end_ns, stop_ns) - anchor_ns) * 1000 - start_ps;
  Row copy =
      run.line.kind == LineKind::kSamples
          ? CopySamples(row, kept_ps)
          : CopyEvent(row, CutOf(row_start_ns < start_ns, stop_ns < row_end_ns), omitted_stat);
  copy.start_ps = start_ps;
  copy.duration_ps = kept_ps;
  if (std::exchange(last_run_, &run) != &run) last_copied_run_ = to_.RunOf(run.line);
  to_.Append(last_copied_run_, copy);
}

Chunk ChunkCutter::Finish() {
  to_.chunk().stacks = stack_table_.Finish();
  return to_.Finish();
}

}  // namespace planetrace
