// The tables that have a row for each row of a chunk. Each row of a chunk goes to one of them.
#pragma once

#include "client/tables/process_table.h"
#include "client/tables/stats_column.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace::tables {

class EventsTable : public ProcessTable {
 public:
  explicit EventsTable(Channel& channel) : ProcessTable("events", channel) {}
  void AddChunk(const Chunk& chunk);

 private:
  // What the rows of one type share, on one line.
  struct TypeCodes {
    TextCode name;
    TextCode kind;
    const Run* run = nullptr;  // The one that `kind` is for.
  };

  void AddRun(const Chunk& chunk, const Run& run);
  void ForgetCodes() override { std::fill(types_.begin(), types_.end(), TypeCodes()); }

  RunColumn<std::string> device_{*this, "device"};
  RunColumn<int64_t> thread_id_{*this, "thread_id", Nulls::kNone};
  RunColumn<std::string> thread_{*this, "thread"};
  TextColumn kind_{*this, "kind", Nulls::kNone};
  TextColumn name_{*this, "name", Nulls::kNone};
  TimeColumns time_{*this};
  RunColumn<int64_t> step_{*this, "step"};
  NumberColumn<int64_t> correlation_id_{*this, "correlation_id"};
  StatsColumn stats_{*this, "stats", stat::kCorrelationId};

  std::vector<TypeCodes> types_;
};

class SamplesTable : public ProcessTable {
 public:
  explicit SamplesTable(Channel& channel) : ProcessTable("samples", channel) {}
  void AddChunk(const Chunk& chunk);

 private:
  void AddStack(const StackTable& stacks, uint32_t stack);
  void ForgetCodes() override { std::fill(frames_.begin(), frames_.end(), TextCode()); }

  RunColumn<int64_t> thread_id_{*this, "thread_id", Nulls::kNone};
  RunColumn<std::string> thread_{*this, "thread"};
  TimeColumns time_{*this};
  RunColumn<int64_t> step_{*this, "step"};
  NumberColumn<int64_t> samples_{*this, "samples"};
  TextColumn state_{*this, "state"};
  TextColumn system_call_{*this, "system_call"};
  NumberColumn<int64_t> gil_holder_{*this, "gil_holder"};
  TextColumn function_{*this, "function"};
  TextColumn file_{*this, "file"};
  NumberColumn<int32_t> line_{*this, "line"};
  TextListColumn stack_{*this, "stack"};

  std::vector<TextCode> frames_;  // By their index in the chunk's StackTable.
  std::vector<TextCode> innermost_first_;
};

class CountersTable : public ProcessTable {
 public:
  explicit CountersTable(Channel& channel) : ProcessTable("counters", channel) {}
  void AddChunk(const Chunk& chunk);

 private:
  RunColumn<std::string> device_{*this, "device"};
  TextColumn name_{*this, "name"};
  NumberColumn<int64_t> time_{*this, "time_ns"};
  RunColumn<int64_t> step_{*this, "step"};
  NumberColumn<double> value_{*this, "value"};
  StatsColumn stats_{*this, "stats", stat::kCounterValue};
};

}  // namespace planetrace::tables
