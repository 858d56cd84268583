// Finds steps in what repeats, for a process whose steps nothing has marked.
//
// The first of these that gives kMinRepeatedSteps is taken:
//
//   1. NVTX ranges with names like "step 12", whose numbers count up. Each is a step.
//   2. The batches that a thread loads, if it is the main thread or runs backward passes. A step
//      lasts from the start of one loading to the start of the next.
//   3. Backward passes. A step lasts from the end of one to the end of the next.
//   4. The batches that any thread loads, such as one that prefetches.
//   5. The rarest collective that comes at a steady pace. An iteration may issue the same one for
//      each layer, but none comes more rarely than once an iteration unless the job logs or saves.
//
// Stack samples are not used: a loop whose period is near the sampler's looks like a much slower
// one.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "proto/analysis/earliest.h"
#include "proto/analysis/step.h"
#include "proto/analysis/step_activities.h"

namespace planetrace::analysis {

inline constexpr size_t kMinRepeatedSteps = 3;

struct RepeatedSteps {
  StepOrigin origin = StepOrigin::kNone;
  std::vector<Step> steps;  // By start.
  bool are_numbered_by_job = false;
  bool may_go_on = false;  // Later events did not fit into their list.
};

// Its events may be added in any order.
class RepeatFinder {
 public:
  explicit RepeatFinder(size_t max_events) : ranges_(max_events), collectives_(max_events) {}

  // The range must be whole.
  void AddNumberedRange(const Interval& range, int64_t number, uint64_t thread) {
    ranges_.Add({range, static_cast<uint64_t>(number), thread});
  }
  // `kind` is the same for collectives of one name, group and size, in every process.
  void AddCollective(int64_t start_ps, uint64_t kind, uint64_t thread) {
    collectives_.Add({{start_ps, start_ps}, kind, thread});
  }

  // Call it once. The activities must be in the order of their starts.
  RepeatedSteps Find(const std::vector<StepActivity>& activities, uint64_t main_thread);

 private:
  struct Event : Interval {
    uint64_t key = 0;
    uint64_t thread = 0;
  };
  struct Before {
    bool operator()(const Event& a, const Event& b) const {
      return std::tie(a.start_ps, b.end_ps, a.key, a.thread) <
             std::tie(b.start_ps, a.end_ps, b.key, b.thread);
    }
  };

  RepeatedSteps FromRanges();
  RepeatedSteps FromCollectives();

  Earliest<Event, Before> ranges_;
  Earliest<Event, Before> collectives_;
};

}  // namespace planetrace::analysis
