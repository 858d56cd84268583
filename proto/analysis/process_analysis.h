// Finds the steps and collectives of one process, from its chunks.
//
//   Names names;
//   MemoryBudget budget;
//   ProcessAnalysis analysis({.time_base = TimeBase(start_ns), .main_thread = pid}, names, budget);
//   for (const Chunk& chunk : chunks) analysis.AddChunk(chunk);
//   const ProcessSummary summary = analysis.Finish();
//
// The result does not depend on how the events are cut into chunks, nor on the chunks' anchors. Nor
// does it need them in the order of time, which a daemon cannot give: a scope is delivered when it
// ends, so a step comes after all that is inside it, and a GPU's chunks lag behind the host's. Any
// order at all gives the same result until `max_pending_steps` events have claimed to be a step.
// Past that, the steps of each line must nest, and come roughly in the order of their ends.
//
// No chunk is kept, and memory is bounded by the options however many are added.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "proto/analysis/collective_finder.h"
#include "proto/analysis/line_role.h"
#include "proto/analysis/process_summary.h"
#include "proto/analysis/step_finder.h"
#include "proto/xplane/time_base.h"

namespace planetrace::analysis {

// The value of Step::thread for the steps of that line's thread.
uint64_t ThreadKeyOf(const Chunk& chunk, const LineInfo& line);

class ProcessAnalysis {
 public:
  struct Options {
    TimeBase time_base;
    int64_t main_thread = 0;  // Its line's id, which is the process's pid.
    // Events outside this part of the timeline are ignored, and those across its edges are cut.
    Interval selected{0, kTimelineNs * 1000};
    // The longest list of steps or of collectives. Later steps still count in the step times.
    size_t max_kept = 10'000;
    std::optional<size_t> max_collectives;  // In place of that, for the collectives.
    bool keeps_latest_collectives = false;
    size_t max_pending_steps = 1 << 12;
  };

  // Processes that are to be compared must share `names`. Both references must outlive it.
  ProcessAnalysis(const Options& options, Names& names, MemoryBudget& budget);

  void AddChunk(const Chunk& chunk);

  // Call it once, after the last chunk. For the result so far, call it on a copy.
  ProcessSummary Finish();

 private:
  class ChunkReader;

  Options options_;
  Names& names_;
  StepFinder steps_;
  CollectiveFinder collectives_;
  uint64_t main_thread_key_ = 0;  // As in Step::thread. It is known once that thread has a phase.
  // A number for each GPU's plane, by its id and name, in the order in which they were first seen.
  std::map<std::pair<int64_t, std::string>, int32_t> devices_;
};

}  // namespace planetrace::analysis
