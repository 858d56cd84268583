// What the readers of an Nsight Systems export share: its tables, its processes, and the stage
// that its events go to.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/import/nsight/sqlite_file.h"
#include "client/import/trace/event_stager.h"

namespace planetrace {

// Nsight packs ids into one number: the machine, then 24 bits of pid, then 24 of tid.
inline constexpr int kNsightIdBits = 24;
constexpr int64_t LowNsightId(int64_t id) { return id & ((int64_t{1} << kNsightIdBits) - 1); }

struct NcclPlace {
  int32_t rank = kNoRank;
  int32_t size = 0;
};

class NsightTrace {
 public:
  NsightTrace(SqliteFile file, ImportedHost scratch)
      : file_(std::move(file)), stager_(std::move(scratch)) {}

  SqliteFile& file() { return file_; }
  EventStager& stager() { return stager_; }
  StagedTrace& trace() { return stager_.trace(); }

  // The index in StagedTrace::pids of the process with that globalPid or globalTid.
  std::optional<int> FindProcess(int64_t global_id) const;
  // The same, but a new process is added. If there are too many, it counts the event as dropped.
  std::optional<int> ProcessOf(std::optional<int64_t> global_id);

  // Reads a table of events, whose columns `start` and `end` need not be named.
  absl::Status ReadEvents(SqliteFile::Query query,
                          absl::FunctionRef<absl::Status(const SqliteRow&)> take);
  // The tables of events that have rows, and were not read.
  std::vector<std::string> UnreadTables();

  // An event with no usable time is counted as dropped.
  absl::Status Write(const TracePlace& place, std::optional<int64_t> start_ns,
                     std::optional<int64_t> end_ns, absl::string_view name,
                     const std::vector<NamedStat>& stats);
  // The end of the last event so far.
  int64_t LatestNs();

  // By process: its place in the largest NCCL communicator that it was seen to make.
  absl::flat_hash_map<int, NcclPlace>& nccl_places() { return nccl_places_; }

 private:
  SqliteFile file_;
  EventStager stager_;
  absl::flat_hash_map<int64_t, int> processes_;
  absl::flat_hash_set<std::string> read_tables_;
  absl::flat_hash_map<int, NcclPlace> nccl_places_;
};

}  // namespace planetrace
