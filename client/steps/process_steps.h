#pragma once

#include <deque>
#include <vector>

#include "proto/analysis/process_analysis.h"

namespace planetrace {

// A whole step as its thread ran it. Its times are on its host's clock.
struct RecordedStep {
  int64_t number = 0;
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  uint64_t thread = 0;  // As analysis::ThreadKeyOf gives it.
};

struct StepList {
  std::vector<RecordedStep> steps;  // By start.
  analysis::StepOrigin origin = analysis::StepOrigin::kNone;
  bool has_local_numbers = false;  // They count from the capture's start, so ranks may differ.
};

// Finds one process's steps while its chunks arrive. It uses the analysis that reports use, so the
// two agree on what a step is.
class ProcessSteps {
 public:
  // No event may be before `zero_ns`. Both references must outlive it.
  ProcessSteps(int64_t zero_ns, int64_t pid, size_t max_steps, analysis::Names& names,
               analysis::MemoryBudget& budget);

  void Add(const Chunk& chunk);
  // Brings list() and has_ended_a_cut_step() up to date, which costs too much to do for each chunk.
  void Analyze();

  const StepList& list() const { return list_; }
  // Such as the one that was under way when the capture began.
  bool has_ended_a_cut_step() const { return has_ended_a_cut_step_; }
  bool has_phases() const { return has_phases_; }
  // Rises whenever events arrive that a hung process would not have.
  uint64_t activity() const { return activity_; }
  // Whether GPU work that it launched up to that time may not have run yet.
  bool MayAwaitGpu(int64_t time_ns) const { return uses_gpu_ && gpu_done_until_ns_ < time_ns; }

 private:
  struct CudaCall {
    int64_t time_ns;
    int64_t correlation;
  };

  void FollowGpu(const Chunk& chunk, const Run& run);

  const int64_t zero_ns_;
  analysis::ProcessAnalysis analysis_;
  bool is_analyzed_ = true;
  StepList list_;
  bool has_ended_a_cut_step_ = false;
  bool has_phases_ = false;
  uint64_t activity_ = 0;

  // A process's correlation ids count up, so work with a later id shows that the GPU has come past
  // a call. The last call of each chunk stands for the rest.
  std::deque<CudaCall> pending_calls_;
  int64_t last_run_correlation_ = 0;
  int64_t gpu_done_until_ns_ = 0;
  bool uses_gpu_ = false;
};

}  // namespace planetrace
