// What must be known of a whole process before its first row can be written: its steps, its
// collectives and its threads' names. A first pass over its chunks finds them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "client/tables/host_session.h"
#include "client/tables/step_index.h"
#include "proto/analysis/process_summary.h"
#include "proto/scan/profile.h"

namespace planetrace::tables {

class ProcessOutline {
 public:
  // From the process's chunks. Both references must outlive it.
  ProcessOutline(HostSession& host, const v1::Process& record, analysis::Names& names);
  // From what a daemon's summary says of a process whose events are not in the session. `summary`
  // is null if that says nothing.
  ProcessOutline(const v1::Process& record, const report::ProcessProfile* summary,
                 const analysis::Names& names);

  // As in the manifest, but partial if some of its events could not be read.
  const v1::Process& record() const { return record_; }
  const analysis::ProcessSummary& summary() const { return summary_; }
  // Those that ended at some time that is not known, as all in a flight dump did. The summary has
  // no use for them.
  const std::vector<analysis::Collective>& untimed() const { return untimed_; }
  const analysis::Names& names() const { return names_; }
  uint64_t events() const { return events_; }  // As `report` counts them.
  uint64_t samples() const { return samples_; }

  // A host that runs ahead of its GPU is in a later step than the GPU at the same moment.
  const StepIndex& host_steps() const { return host_steps_; }
  const StepIndex& device_steps() const { return device_steps_; }
  // The step of GPU work that has that number as its stat, which is its launch's.
  std::optional<int64_t> StepOfLaunch(int64_t number) const;

  // A thread may be renamed while it is recorded, and its last name counts.
  const std::string& ThreadName(const Chunk& chunk, const LineInfo& line) const;

 private:
  using LineKey = std::tuple<int64_t, std::string, int64_t, LineKind, std::string>;
  using MarkerStarts = absl::flat_hash_map<int64_t, int64_t>;  // Picoseconds, by step number.

  static LineKey KeyOf(const Chunk& chunk, const LineInfo& line);
  void NoteLines(HostSession& host, const Chunk& chunk, MarkerStarts& markers);
  void NoteUntimedCollectives(HostSession& host, const Chunk& chunk, analysis::Names& names);
  void IndexSteps(std::vector<analysis::Step> on_host, const MarkerStarts& markers);

  v1::Process record_;
  const analysis::Names& names_;
  analysis::ProcessSummary summary_;
  std::vector<analysis::Collective> untimed_;
  uint64_t events_ = 0;
  uint64_t samples_ = 0;
  StepIndex host_steps_;
  StepIndex device_steps_;
  absl::flat_hash_map<int64_t, int64_t> steps_of_launches_;
  std::map<LineKey, std::string> thread_names_;
};

}  // namespace planetrace::tables
