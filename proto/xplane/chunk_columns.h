// What the encoder and the decoder of chunks agree on.
//
// Each column holds what is left after a prediction that the decoder repeats:
//
//   shape     0 if it is the shape that this type had last, else the shape plus one
//   start     the gap after the previous row's end, or, with the low bit set, after its start
//   duration  as it is; both times in units of time_unit_ps, the coarsest that is exact
//   value     the change since the last row of this type and shape, else of this shape
//
// Arithmetic wraps, so any 64-bit value comes back as it went in.
#pragma once

#include "proto/xplane/chunk.h"

namespace planetrace {

// Far enough from the limits of int64 that sums of two times cannot overflow: 26 days.
inline constexpr int64_t kMaxRowTimePs = int64_t{1} << 61;

// Doubles with few digits differ only in their high bytes, and a varint is short only if the low
// bytes alone are set. So the bytes of a double are reversed.
inline uint64_t Residual(StatKind kind, uint64_t value, uint64_t predicted) {
  return kind == StatKind::kDouble ? __builtin_bswap64(value ^ predicted) : value - predicted;
}
inline uint64_t FromResidual(StatKind kind, uint64_t residual, uint64_t predicted) {
  return kind == StatKind::kDouble ? __builtin_bswap64(residual) ^ predicted : residual + predicted;
}

inline bool HasStorableTimes(const Row& row) {
  return row.start_ps > -kMaxRowTimePs && row.start_ps < kMaxRowTimePs &&
         row.duration_ps > -kMaxRowTimePs && row.duration_ps < kMaxRowTimePs;
}

}  // namespace planetrace
