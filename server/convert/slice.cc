#include "server/convert/slice.h"

#include "proto/xplane/chunk_cutter.h"

namespace planetrace {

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
  ChunkCutter cutter(chunk);
  for (const Run& run : chunk.runs) {
    for (const Row& row : run.rows) {
      const Selection needs = Selection::NeedsOf(row);
      if (!selection.Covers(needs) || !window.Overlaps(SpanOfRow(run.line, row))) continue;
      cutter.Copy(run, row, window.start_ns, window.stop_ns, selection.OmittedStat(needs));
    }
  }
  return cutter.Finish();
}

}  // namespace planetrace
