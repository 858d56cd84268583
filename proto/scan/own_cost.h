// Estimates by how much planetrace's own tracers, --python and --torch, stretched a job's steps.
//
// The cost is a count of events times a price for each. Most of that price is what CPython or
// PyTorch spends on calling a hook, which the hook cannot time, and running a benchmark inside the
// job could disturb it. But the events show it: where they follow each other closely, the job does
// little between them, so their spacing is mostly the price. That measures it on the job's own
// machine and interpreter. docs/python.md has the errors of this.
//
// For example, half of a loader worker's calls begin within 160 ns of the one before, so each
// is priced at 200 ns. It makes 3 million a second, so 60% of its time is ours. Its rank waits 40
// ms for a batch in each step of 90 ms. Without us the worker would be 54 ms faster a step, so all
// 40 are ours. Had the rank waited 70 ms, 16 would be the loader's own.
#pragma once

#include <vector>

#include "proto/scan/own_cost_tally.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

// The process's steps, each with the time since the one before it. A job that marks its steps often
// loads its batches between them. OwnCost::step_ps is for these.
std::vector<Step> StepsWithGaps(const ProcessProfile& process);

// Counts the events of one process that cost its threads time.
class OwnCostMeter {
 public:
  // For each event on a line of a host thread, in the order of their starts.
  void Add(LineKind kind, bool drives_job, int64_t start_ps) {
    if (kind == LineKind::kPython) {
      call_spacing_.Add(start_ps);
      (drives_job ? driver_calls_ : background_calls_).Add(start_ps);
    } else if (kind == LineKind::kTorch) {
      operator_spacing_.Add(start_ps);
      // Operators on any thread count, since on a GPU the backward pass has a thread of its own.
      operators_.Add(start_ps);
    } else if (kind == LineKind::kPhases && drives_job && phase_starts_.size() < kMaxPhases) {
      phase_starts_.push_back(start_ps);
    }
  }
  // Sets ProcessProfile::own_cost, in CPU time. The process's steps must be final.
  void Finish(const v1::Process& record, ProcessProfile& process) const;

 private:
  static constexpr size_t kMaxPhases = 1 << 20;

  Interval LoadingOf(const Step& step) const;

  EventTally driver_calls_;
  EventTally background_calls_;
  EventTally operators_;
  EventSpacing call_spacing_;
  EventSpacing operator_spacing_;
  std::vector<int64_t> phase_starts_;
};

}  // namespace planetrace::report
