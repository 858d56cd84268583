// Chooses a process's steps from all the events that claim to be one, which are called markers.
//
// 1. Where markers nest on one line, as steps do in an epoch, only the innermost count.
// 2. Where several tracers mark steps, the job's own markers win over those that a tracer inferred,
//    and then the tracer with the most.
// 3. If the host runs ahead of the GPU, the GPU's work times the steps (device_steps.h).
// 4. Inferred steps that are parts of one iteration are joined (iterations.h).
// 5. If there is no marker at all, not even a cut one, steps come from what repeats (repeats.h).
//
// Markers may come in any order. They wait in a buffer, and when that is full the earlier ones are
// decided. A marker that comes later still, as an epoch does when it ends, is recognised as an
// outer one because a decided marker of its line starts inside it.
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "proto/analysis/decoded_event.h"
#include "proto/analysis/device_steps.h"
#include "proto/analysis/earliest.h"
#include "proto/analysis/iterations.h"
#include "proto/analysis/repeats.h"
#include "proto/analysis/step.h"
#include "proto/analysis/step_activities.h"
#include "proto/base/recent_map.h"

namespace planetrace::analysis {

struct StepMarker : Interval {
  int64_t number = 0;
  LineKind line_kind = LineKind::kScopes;
  bool is_profiler_step = false;  // PyTorch's "ProfilerStep#3".
  bool is_whole = false;          // It was recorded, and is selected, from its start to its end.
  // After its last optimizer step a job saves and shuts down, which is no step at all.
  bool is_shutdown = false;
  StepOrigin origin = StepOrigin::kMarker;
  bool has_local_number = false;  // It counts from the start of the recording.
};

// The event must have kStepField.
StepMarker ReadStepMarker(EventDecoder& decoder, const DecodedEvent& event, LineKind line_kind);

class StepFinder {
 public:
  // It lists at most `max_steps`, and lets at most `max_pending` markers wait between chunks.
  StepFinder(const Interval& selected, size_t max_steps, size_t max_pending, MemoryBudget& budget);

  // `line` and `thread` are any numbers that tell the marker's line and thread from the others.
  void AddMarker(const StepMarker& marker, uint64_t line, uint64_t thread);
  // Markers are decided only between chunks, since within one an outer marker precedes its inner
  // ones.
  void EndChunk();
  DeviceSteps& device_steps() { return device_steps_; }
  IterationFinder& iterations() { return iterations_; }
  RepeatFinder& repeats() { return repeats_; }
  // It must lie within the selected time.
  void AddActivity(const StepActivity& activity) { activities_.Add(activity); }

  // `main_thread` is a number as for AddMarker. `collectives` are in the order of their starts.
  StepSummary Finish(uint64_t main_thread, std::span<const Collective> collectives);

 private:
  struct PendingMarker : StepMarker {
    uint64_t line = 0;
    uint64_t thread = 0;
  };
  // By start, and an outer marker before an inner one.
  using Order = std::tuple<int64_t, int64_t, bool, int64_t>;
  struct StepBefore {
    bool operator()(const Step& a, const Step& b) const {
      return std::tie(a.start_ps, b.end_ps, a.number) < std::tie(b.start_ps, a.end_ps, b.number);
    }
  };
  // The steps of one tracer, which is one kind of line, that it found in one way.
  struct Series {
    Earliest<Step, StepBefore> steps;
    Durations times;
    int64_t cut_ps = 0;
    bool has_own_markers = false;
    bool has_local_numbers = false;
  };

  // With gradient accumulation a step has dozens of phases, and with tensor parallelism hundreds of
  // collectives. A process that has fewer takes no memory for them.
  static constexpr size_t kMaxActivities = 1 << 18;

  static Order OrderOf(const StepMarker& marker);
  Series& SeriesOf(const StepMarker& marker);
  void DecideEarliest(size_t count);
  bool EnclosesDecidedMarker(const PendingMarker& marker) const;
  void TakeMarkedSteps(StepSummary& summary);
  void TakeRepeatedSteps(RepeatedSteps found, StepSummary& summary);
  bool IsFirstStepStartUp(const StepSummary& summary) const;

  Interval selected_;
  size_t max_steps_;
  size_t max_pending_;
  MemoryBudget& budget_;
  std::vector<PendingMarker> pending_;
  RecentMap<Order> last_decided_;  // By line.
  std::map<std::pair<LineKind, StepOrigin>, Series> series_;
  std::optional<uint64_t> first_line_;
  uint64_t first_thread_ = 0;
  bool has_several_lines_ = false;
  bool has_shutdown_ = false;
  DeviceSteps device_steps_{max_steps_};
  IterationFinder iterations_{max_steps_};
  RepeatFinder repeats_{kMaxActivities};
  Earliest<StepActivity, ActivityBefore> activities_{kMaxActivities};
};

}  // namespace planetrace::analysis
