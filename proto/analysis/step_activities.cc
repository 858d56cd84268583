#include "proto/analysis/step_activities.h"

#include <map>

#include "proto/xplane/vocabulary.h"

namespace planetrace::analysis {
namespace {

using ActivityKind = StepActivity::Kind;

int64_t& PartOf(StepParts& parts, ActivityKind kind) {
  switch (kind) {
    case ActivityKind::kLoading:
      return parts.loading_ps;
    case ActivityKind::kForward:
      return parts.forward_ps;
    case ActivityKind::kBackward:
      return parts.backward_ps;
    case ActivityKind::kOptimizer:
      return parts.optimizer_ps;
    case ActivityKind::kGc:
      return parts.gc_ps;
    case ActivityKind::kCompilation:
      break;
  }
  return parts.compilation_ps;
}

// Turns activities that may nest into stretches that do not overlap, in the order of time. Each
// moment goes to the activity that began last among those under way:
//
//   activities   |------------ optimizer ------------|
//                 |-- forward --|-- backward --|
//   stretches    o|-- forward --|-- backward --|- o -|
class Stretches {
 public:
  // They must come in the order of their starts.
  void Add(const StepActivity& activity) {
    AdvanceTo(activity.start_ps);
    open_.push_back(&activity);
  }

  // Call it once all have been added.
  void Finish() { AdvanceTo(INT64_MAX); }

  void AddTo(Step& step) const {
    auto stretch =
        std::partition_point(stretches_.begin(), stretches_.end(),
                             [&](const Stretch& s) { return s.end_ps <= step.start_ps; });
    for (; stretch != stretches_.end() && stretch->start_ps < step.end_ps; ++stretch) {
      PartOf(step.parts, stretch->kind) += step.OverlapPs(stretch->start_ps, stretch->end_ps);
    }
  }

 private:
  struct Stretch : Interval {
    ActivityKind kind;
  };

  void AdvanceTo(int64_t time_ps) {
    for (; !open_.empty(); open_.pop_back()) {
      const StepActivity& innermost = *open_.back();
      const int64_t end_ps = std::min(innermost.end_ps, time_ps);
      if (end_ps > now_ps_) stretches_.push_back({{now_ps_, end_ps}, innermost.kind});
      now_ps_ = std::max(now_ps_, end_ps);
      if (innermost.end_ps > time_ps) break;
    }
    now_ps_ = time_ps;
  }

  std::vector<const StepActivity*> open_;
  std::vector<Stretch> stretches_;
  int64_t now_ps_ = 0;
};

// Nothing says when the brief collections ran, so they go to the step of the one that reports them.
void AddBriefCollections(const StepActivity& collection, std::span<Step> steps) {
  const auto next = std::partition_point(steps.begin(), steps.end(), [&](const Step& step) {
    return step.start_ps <= collection.start_ps;
  });
  if (next == steps.begin() || next[-1].end_ps <= collection.start_ps) return;
  Step& step = next[-1];
  step.parts.gc_ps += std::clamp<int64_t>(collection.brief_ps, 0, step.ps() - step.parts.gc_ps);
}

}  // namespace

std::optional<StepActivity::Kind> StepActivity::KindOf(absl::string_view name) {
  if (name == kLoadingPhase) return Kind::kLoading;
  if (name == kForwardPhase) return Kind::kForward;
  if (name == kBackwardPhase) return Kind::kBackward;
  if (name == kOptimizerPhase) return Kind::kOptimizer;
  if (name == kGarbageCollection) return Kind::kGc;
  if (name == kCompilation) return Kind::kCompilation;
  return std::nullopt;
}

void MeasureStepParts(const std::vector<StepActivity>& activities, std::span<Step> steps) {
  // A collection holds the GIL, so it stops a step on any thread. The rest count only on its own.
  Stretches collections;
  std::map<uint64_t, Stretches> phases;
  std::map<uint64_t, Stretches> compilations;
  for (const StepActivity& activity : activities) {
    if (activity.kind == ActivityKind::kGc) {
      collections.Add(activity);
    } else {
      (activity.is_phase() ? phases : compilations)[activity.thread].Add(activity);
    }
  }
  collections.Finish();
  for (Step& step : steps) collections.AddTo(step);
  for (auto* by_thread : {&phases, &compilations}) {
    for (auto& [thread, stretches] : *by_thread) stretches.Finish();
    for (Step& step : steps) {
      const auto own = by_thread->find(step.thread);
      if (own != by_thread->end()) own->second.AddTo(step);
    }
  }
  for (const StepActivity& activity : activities) {
    if (activity.brief_ps != 0) AddBriefCollections(activity, steps);
  }
}

void MeasurePhasesInCollectives(const std::vector<StepActivity>& activities,
                                std::span<const Collective> collectives, StepSummary& summary) {
  if (collectives.empty()) return;
  std::map<uint64_t, Stretches> phases;
  for (const StepActivity& activity : activities) {
    if (activity.is_phase()) phases[activity.thread].Add(activity);
  }
  for (auto& [thread, stretches] : phases) stretches.Finish();
  auto next = collectives.begin();
  int64_t counted_until_ps = INT64_MIN;  // Collectives may overlap, and no moment counts twice.
  for (const Step& step : std::span(summary.steps).first(summary.steps_with_parts)) {
    for (; next != collectives.end() && next->start_ps < step.end_ps; ++next) {
      Step part{{std::max({next->start_ps, step.start_ps, counted_until_ps}),
                 std::min(next->end_ps, step.end_ps)}};
      if (part.end_ps > part.start_ps) {
        phases[step.thread].AddTo(part);
        summary.ps_in_collectives += part.ps();
        summary.phases_in_collectives += part.parts;
        counted_until_ps = part.end_ps;
      }
      if (next->end_ps > step.end_ps) break;  // It goes on in the next step.
    }
  }
}

}  // namespace planetrace::analysis
