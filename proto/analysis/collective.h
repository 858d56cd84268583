// A process's collectives, as an analysis gives them.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/analysis/interval.h"
#include "proto/analysis/names.h"

namespace planetrace::analysis {

// One process's part in a collective.
struct Collective : Interval {
  static constexpr int64_t kNoSequence = -1;
  static constexpr int32_t kOnHost = -1;

  int64_t sequence = kNoSequence;
  uint64_t communicator = 0;  // It is 0 if unknown, and a NameId if the event gives it as text.
  NameId name = kNoName;
  int32_t device = kOnHost;  // Or which of the process's GPUs ran it, counted from 0.
};

struct CollectiveSummary {
  std::vector<Collective> collectives;  // The earliest whole ones, by start.
  bool has_more_collectives = false;    // Some did not fit into their list.

  // The longest of those that were still open when the recording ended. It has no length if there
  // is none.
  Collective unfinished;
  int64_t unfinished_members = 0;  // The size of its communicator, or 0 if that is not known.
};

}  // namespace planetrace::analysis
