// Puts rows from any number of chunks on one timeline.
//
// A row's start counts from its line's timestamp. That timestamp may differ in every chunk of the
// line, and the start may be negative, so rows can be compared only after this conversion.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "proto/xplane/chunk.h"

namespace planetrace {

inline constexpr int64_t kDayNs = int64_t{86400} * 1'000'000'000;

// How long one timeline is. Its times are picoseconds in 64 bits, which hold 106 days. That leaves
// room for an event of the greatest length at its end, and for adding two times.
inline constexpr int64_t kTimelineNs = 25 * kDayNs;

class TimeBase {
 public:
  // The rows of a run that begin on the timeline, or early enough to reach into it.
  struct PlacedRun {
    std::span<const Row> rows;
    int64_t line_ps = 0;  // Add it to a row's times, and pass the sum to WithoutDrift.
  };

  // `zero_ns` is the start of the timeline, on the clock that the chunks were recorded with. If
  // that clock drifts, it has gained `drift_ppb` parts in a billion since it read `reference_ns`.
  explicit TimeBase(int64_t zero_ns, double drift_ppb = 0, int64_t reference_ns = 0)
      : zero_ns_(zero_ns),
        drift_(drift_ppb * 1e-9),
        reference_ps_(drift_ppb == 0 ? 0 : static_cast<double>(reference_ns - zero_ns) * 1000) {}

  PlacedRun Place(const Run& run) const {
    int64_t line_ns = 0;
    if (__builtin_sub_overflow(run.line.timestamp_ns, zero_ns_, &line_ns) ||
        line_ns > kMaxLineDistanceNs || line_ns < -kMaxLineDistanceNs) {
      return {};
    }
    const int64_t line_ps = line_ns * 1000;
    const auto first_from = [&](int64_t time_ns) {
      return std::partition_point(run.rows.begin(), run.rows.end(), [&](const Row& row) {
        return WithoutDrift(line_ps + row.start_ps) < time_ns * 1000;
      });
    };
    const auto begin = first_from(-kLongestEventNs);
    return {{begin, std::max(begin, first_from(kTimelineNs))}, line_ps};
  }

  bool has_drift() const { return drift_ != 0; }

  // Starts and ends both go through this function, so events that nest still do afterwards.
  int64_t WithoutDrift(int64_t time_ps) const {
    if (!has_drift()) return time_ps;
    const double drift_ns = (static_cast<double>(time_ps) - reference_ps_) * (drift_ / 1000);
    return time_ps - static_cast<int64_t>(drift_ns) * 1000;
  }

 private:
  static constexpr int64_t kLongestEventNs = 26 * kDayNs;
  // A row is less than 27 days from its line's timestamp, so none of a line beyond this is in
  // reach.
  static constexpr int64_t kMaxLineDistanceNs = 53 * kDayNs;

  int64_t zero_ns_;
  double drift_;
  double reference_ps_;
};

}  // namespace planetrace
