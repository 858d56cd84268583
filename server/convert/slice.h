#pragma once

#include <optional>

#include "server/convert/plane_output.h"

namespace planetrace {

inline Span SpanOfRow(const LineInfo& line, const Row& row) {
  return {line.timestamp_ns + row.start_ps / 1000, line.timestamp_ns + row.end_ps() / 1000};
}

// The part of a converted chunk that one subscriber gets: the rows that its selection covers, cut
// to its window. Subscribers that get the same part have equal slices, so it is made only once.
struct Slice {
  // Nothing if the chunk certainly has no row for that subscriber.
  static std::optional<Slice> For(const ConvertedChunk& converted, Selection selection,
                                  Window window);

  // Whether it is the chunk as it stands, which then needs no copy.
  bool IsAllOf(const ConvertedChunk& converted) const;
  // The copy's tables hold only what its rows use, so that no other subscriber's names show.
  Chunk CopyFrom(const Chunk& chunk) const;

  bool operator==(const Slice&) const = default;

  Selection selection;
  Window window;
};

}  // namespace planetrace
