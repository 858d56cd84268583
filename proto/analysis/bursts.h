// Remembers when something happened, in bounded memory, for events that are too many to keep.
//
// Events with the same key that follow each other closely are merged into one burst:
//
//   events   |--| |-||---|        |-| |--|
//   bursts   |-----------|        |------|
//
// The bursts do not depend on the order in which the events are added. When there are too many, the
// gap that still counts as close doubles, so the largest gaps are the ones that are remembered.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "proto/analysis/interval.h"

namespace planetrace::analysis {

struct Burst : Interval {
  int64_t key = 0;
};

class Bursts {
 public:
  Bursts(size_t max_bursts, int64_t max_gap_ps)
      : max_bursts_(max_bursts), max_gap_ps_(max_gap_ps) {}

  void Add(const Interval& event, int64_t key = 0) {
    if (!bursts_.empty() && Continues(bursts_.back(), {event, key})) {
      bursts_.back().end_ps = std::max(bursts_.back().end_ps, event.end_ps);
    } else {
      Begin({event, key});
    }
  }

  // Returns the bursts by key and then by start, and keeps none. There is no result if they did not
  // fit even with gaps of a second closed.
  std::optional<std::vector<Burst>> Take();

 private:
  bool Continues(const Burst& burst, const Burst& next) const {
    return next.key == burst.key && next.start_ps >= burst.start_ps &&
           next.start_ps - burst.end_ps <= max_gap_ps_;
  }
  void Begin(const Burst& burst);
  void Sort();
  void Merge();  // They must be sorted.

  size_t max_bursts_;
  int64_t max_gap_ps_;
  std::vector<Burst> bursts_;
  bool overflowed_ = false;
};

}  // namespace planetrace::analysis
