// The first pass over a JSON trace: its records become staged events.
#pragma once

#include "client/import/trace/event_stager.h"
#include "client/import/trace/torch_event.h"
#include "client/import/trace/trace_pairs.h"

namespace planetrace {

class TraceStager {
 public:
  explicit TraceStager(ImportedHost scratch);
  TraceStager(const TraceStager&) = delete;
  TraceStager& operator=(const TraceStager&) = delete;

  absl::Status Add(const JsonRecord& record);
  absl::StatusOr<StagedTrace> Finish() &&;

  // Whether any record was an event with a time. Metadata and damage alone make no trace.
  bool has_events() const { return has_events_; }
  uint64_t lost_events() const { return trace_.broken_events + trace_.untimed_events; }

 private:
  struct AutogradFlow {
    std::optional<int64_t> line;
    int64_t number = 0;
  };

  void AddTopLevel(const JsonRecord& record);
  absl::Status AddEvent(const JsonRecord& record);
  absl::Status AddTimedEvent(const JsonRecord& record, char phase, int pid);
  void AddMetadata(const JsonRecord& record, int pid);
  void AddFlow(const JsonRecord& record, bool is_start, int pid);
  absl::Status AddCounter(const JsonRecord& record, int pid, absl::int128 time_ps);
  absl::Status AddHalf(const JsonRecord& record, char phase, TracePlace place,
                       absl::int128 time_ps);
  absl::Status AddPair(const TraceHalf& begin, std::optional<absl::int128> end_ps);

  // These return nothing once the trace has more entries than its tables may hold.
  std::optional<int> PidOf(absl::string_view text);
  std::optional<int64_t> LineOf(const JsonRecord& record, int pid);

  EventStager stager_;
  StagedTrace& trace_ = stager_.trace();
  TorchEvent event_;
  TracePairs pairs_;
  bool has_events_ = false;
  int last_pid_ = 0;
  absl::flat_hash_map<std::string, int> pids_;
  absl::flat_hash_map<std::pair<int, std::string>, int64_t> spare_lines_;
  size_t thread_names_ = 0;
  std::map<std::pair<int, int64_t>, AutogradFlow> flows_;  // By pid and id.
};

}  // namespace planetrace
