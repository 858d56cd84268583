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
  uint64_t communicator = 0;  // It is 0 if unknown, and a hash if the event gives it as text.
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

// One that never finished: the recording or the process ended first, or it was aborted.
struct OpenCollective : Collective {
  int64_t entered_ps = 0;      // Before `start_ps`, if it was open when the recording began.
  NameId call_site = kNoName;  // A flight recorder may have kept the line that called it.
};

// What a process has done of one kind of collective in one communicator, or of its sends to or its
// receives from one peer. Unlike the list of collectives, this covers a recording of any length.
struct CollectiveSeries {
  Collective last;  // Of those that are not open.
  // The communicator's first is left out, since it waits for the other members to start up.
  int64_t longest_ps = 0;
  bool is_only_queued = false;  // As by NCCL's plugin: nothing says whether they have finished.
};

struct CollectiveSummary {
  std::vector<Collective> collectives;  // The earliest whole ones, by start.
  bool has_more_collectives = false;    // Some did not fit into their list.
  std::vector<Group> groups;            // By communicator.
  std::vector<OpenCollective> open;     // The oldest first. Of very many, the newest are left out.
  std::vector<CollectiveSeries> series;

  // It has no length if none is open.
  Collective OldestOpen() const { return open.empty() ? Collective() : Collective(open[0]); }
};

}  // namespace planetrace::analysis
