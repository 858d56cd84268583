#include "server/convert/plane_output.h"

#include "absl/algorithm/container.h"
#include "absl/container/inlined_vector.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {

uint32_t PlaneBuilder::RunOf(int64_t line_id, LineKind kind) {
  if (chunk().runs.empty()) anchor_ns_ = output_.now_ns;
  return ChunkBuilder::RunOf({.id = line_id, .kind = kind, .timestamp_ns = anchor_ns_});
}

uint32_t PlaneBuilder::Place(uint32_t run, Row row, Span span, Selection needs) {
  row.start_ps = PsOf(span.start_ns);
  row.duration_ps = PsOf(span.end_ns) - row.start_ps;
  row.tag = needs.AsTag();
  return Append(run, row);
}

void PlaneBuilder::AddStats(Row& row, std::span<const NamedStat> more) {
  absl::InlinedVector<Stat, 8> stats;
  uint32_t at = row.values_at;
  for (const StatSlot& slot : chunk().shapes[row.shape]) {
    stats.push_back({slot.key, slot.kind, chunk().values[at++]});
  }
  for (const NamedStat& stat : more) stats.push_back(StatOf(stat));
  const Row extended = MakeRow(row.type, {stats.data(), stats.size()});
  row.shape = extended.shape;
  row.values_at = extended.values_at;
}

void PlaneBuilder::MarkCut(Row& row, absl::string_view why) {
  const NamedStat cut{stat::kCut, StatValue::Text(why)};
  AddStats(row, {&cut, 1});
}

ConvertedChunk PlaneBuilder::Finish() {
  Selection needs;
  int64_t start_ps = kReachNs * 1000;
  int64_t end_ps = -start_ps;
  for (Run& run : chunk().runs) {
    std::erase_if(run.rows, [&](const Row& row) {
      needs = needs | Selection::NeedsOf(row);
      if (row.duration_ps < 0) return true;
      start_ps = std::min(start_ps, row.start_ps);
      end_ps = std::max(end_ps, row.end_ps());
      return false;
    });
  }
  std::erase_if(chunk().runs, [](const Run& run) { return run.rows.empty(); });
  if (needs.Has(Selection::kTorch) && absl::c_linear_search(chunk().strings, stat::kTensorShapes)) {
    needs.tracers |= Selection::kTorchShapes;
  }
  return {ChunkBuilder::Finish(), {NsOf(start_ps), NsOf(end_ps)}, needs};
}

}  // namespace planetrace
