// The first pass over a trace: its events go into a scratch session as they come, in any order.
#pragma once

#include <tuple>

#include "client/import/imported_host.h"
#include "client/import/trace/staged_trace.h"
#include "client/import/trace/trace_pairs.h"
#include "client/import/trace/trace_time.h"

namespace planetrace {

class EventStager {
 public:
  explicit EventStager(ImportedHost scratch) : scratch_(std::move(scratch)) {}
  EventStager(const EventStager&) = delete;
  EventStager& operator=(const EventStager&) = delete;

  // The caller fills in its pids, and what else the trace says of itself.
  StagedTrace& trace() { return trace_; }
  TraceEras& eras() { return eras_; }

  // An event that is past a limit is counted in the trace.
  absl::Status Write(const TracePlace& place, absl::int128 start_ps, absl::int128 duration_ps,
                     absl::string_view name, const std::vector<NamedStat>& stats);
  absl::StatusOr<StagedTrace> Finish() &&;

 private:
  using GroupKey = std::tuple<int, EventGroup::Side, int64_t, int, int>;

  // None once the trace has too many groups.
  std::optional<size_t> GroupOf(const TracePlace& place, int era);
  void DropOtherEras();

  ImportedHost scratch_;
  StagedTrace trace_;
  TraceEras eras_;
  uint64_t written_ = 0;
  absl::flat_hash_map<GroupKey, size_t> groups_;
  std::vector<ChunkBuilder*> planes_;  // By group.
  int launching_pid_ = EventGroup::kNoPid;
  std::vector<bool> has_launched_;  // By pid.
};

}  // namespace planetrace
