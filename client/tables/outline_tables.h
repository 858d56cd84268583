// The tables that are made from each process's outline, without a second look at its chunks.
#pragma once

#include "client/tables/process_table.h"

namespace planetrace::tables {

class StepsTable : public ProcessTable {
 public:
  explicit StepsTable(Channel& channel) : ProcessTable("steps", channel) {}
  void AddRows();

 private:
  NumberColumn<int64_t> step_{*this, "step"};
  TimeColumns time_{*this};
  NumberColumn<int64_t> loading_{*this, "loading_ns"};
  NumberColumn<int64_t> forward_{*this, "forward_ns"};
  NumberColumn<int64_t> backward_{*this, "backward_ns"};
  NumberColumn<int64_t> optimizer_{*this, "optimizer_ns"};
  NumberColumn<int64_t> gc_{*this, "gc_ns"};
  NumberColumn<int64_t> compilation_{*this, "compilation_ns"};
  TextColumn origin_{*this, "origin"};
  NumberColumn<Flag> has_local_number_{*this, "has_local_number"};
  NumberColumn<Flag> is_start_up_{*this, "is_start_up"};
};

class CollectivesTable : public ProcessTable {
 public:
  explicit CollectivesTable(Channel& channel) : ProcessTable("collectives", channel) {}
  void AddRows();

 private:
  enum class End { kTimed, kUntimed, kOpen };

  void AddRow(const analysis::Collective& collective, End end);

  TextColumn name_{*this, "name"};
  TimeColumns time_{*this};
  NumberColumn<int64_t> step_{*this, "step"};
  TextColumn communicator_{*this, "communicator"};
  NumberColumn<int64_t> sequence_{*this, "sequence"};
  TextColumn group_name_{*this, "group_name"};
  TextColumn group_ranks_{*this, "group_ranks"};
  NumberColumn<int32_t> group_size_{*this, "group_size"};
  NumberColumn<int32_t> peer_{*this, "peer"};
  NumberColumn<int64_t> bytes_{*this, "bytes"};
  TextColumn dtype_{*this, "dtype"};
  NumberColumn<Flag> is_on_gpu_{*this, "is_on_gpu"};
  NumberColumn<Flag> is_open_{*this, "is_open"};
};

class ProcessesTable : public ProcessTable {
 public:
  explicit ProcessesTable(Channel& channel) : ProcessTable("processes", channel) {}
  void AddRows();

 private:
  NumberColumn<int32_t> local_rank_{*this, "local_rank"};
  NumberColumn<int32_t> world_size_{*this, "world_size"};
  TextColumn command_{*this, "command"};
  TextColumn status_{*this, "status"};
  TextColumn reason_{*this, "reason"};
  NumberColumn<Flag> has_events_{*this, "has_events"};
  NumberColumn<int64_t> events_{*this, "events"};
  NumberColumn<int64_t> dropped_{*this, "dropped"};
  NumberColumn<int64_t> samples_{*this, "samples"};
  TextColumn exit_{*this, "exit"};
  NumberColumn<int64_t> exit_time_{*this, "exit_time_ns"};
  TextColumn host_status_{*this, "host_status"};
  TextColumn host_reason_{*this, "host_reason"};
  NumberColumn<int64_t> clock_bound_{*this, "clock_bound_ns"};
};

}  // namespace planetrace::tables
