// Tells a leak from the other ways in which the use of memory changes.
//
// The time is cut into five equal parts, and each part's lowest sample is its floor. Only what is
// never freed raises a floor. Growth is steady if every floor is clearly above the one before, the
// peaks rise too, and the whole rise is much more than the samples scatter around it.
//
//   a leak          warm-up, or a cache that fills      a sawtooth      one large allocation
//         _-"             _-""""""                      /| /| /|             ,----
//     _-"                /                             / |/ |/ |         ____|
#pragma once

#include <optional>
#include <span>

#include "proto/scan/process_signs.h"

namespace planetrace::report {

struct Trend {
  Interval time;  // From the first sample to the last.
  double mebibytes_per_second = 0;
  double last_mebibytes = 0;  // The highest in the last part.
  bool is_steady = false;
  bool is_late = false;  // It covers only the end of the time that was looked at.

  double seconds() const { return ToNs(time.ps()) / 1e9; }
  double grown_mebibytes() const { return mebibytes_per_second * seconds(); }
};

// Of the points within `time`. There is none unless there are six, and some in each part.
std::optional<Trend> TrendOf(std::span<const MemorySeries::Point> points, const Interval& time);

}  // namespace planetrace::report
