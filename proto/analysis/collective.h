// A process's collectives, as an analysis gives them.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/analysis/interval.h"
#include "proto/analysis/names.h"

namespace planetrace::analysis {

// One process's part in a collective, or a send or a receive.
struct Collective : Interval {
  static constexpr int64_t kNoSequence = -1;
  static constexpr int32_t kOnHost = -1;
  static constexpr int32_t kUnknown = -1;

  // gloo counts all of a group's collectives together, and its transfers for each pair of members
  // and direction. NCCL counts each kind of collective apart.
  int64_t sequence = kNoSequence;
  uint64_t communicator = 0;  // It is 0 if unknown, and a NameId if the event gives it as text.
  NameId name = kNoName;
  int32_t device = kOnHost;  // Or which of the process's GPUs ran it, counted from 0.

  int64_t bytes = kUnknown;
  NameId type = kNoName;     // Of its elements: "float32".
  NameId group = kNoName;    // The framework's name for the communicator.
  NameId members = kNoName;  // For ParseRankList.
  int32_t peer = kUnknown;   // Of a send or a receive. It is an index into the members.
};

// A communicator that the process belongs to.
struct Group {
  uint64_t communicator = 0;
  NameId name = kNoName;
  NameId members = kNoName;  // For ParseRankList.
  int32_t size = Collective::kUnknown;
  int32_t own_rank = Collective::kUnknown;  // An index into the members.
  // The highest sequence numbers of its collectives on gloo by the end of the selected time, even
  // if they came before the recording. 0 says that there has been none.
  int64_t last_entered = Collective::kNoSequence;
  int64_t last_finished = Collective::kNoSequence;
};

struct CollectiveSummary {
  std::vector<Collective> collectives;  // The earliest whole ones, by start.
  bool has_more_collectives = false;    // Some did not fit into their list.
  std::vector<Group> groups;            // By communicator.

  // The longest of those that were still open when the recording ended. It has no length if there
  // is none.
  Collective unfinished;
  int64_t unfinished_members = 0;  // The size of its communicator, or 0 if that is not known.
};

}  // namespace planetrace::analysis
