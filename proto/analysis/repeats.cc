#include "proto/analysis/repeats.h"

#include <map>

namespace planetrace::analysis {
namespace {

// A collective is weaker evidence of a loop than a batch is, so it must repeat more often.
constexpr size_t kMinCollectiveSteps = 8;

// A moment at which one step ends and the next begins.
struct StepBoundary {
  int64_t time_ps;
  int64_t number;  // Of the step that begins.
};

// A number that is left out means that the event between was dropped, so no step spans that.
std::vector<Step> StepsBetween(const std::vector<StepBoundary>& boundaries, uint64_t thread) {
  std::vector<Step> steps;
  for (size_t i = 1; i < boundaries.size(); ++i) {
    const StepBoundary& start = boundaries[i - 1];
    const StepBoundary& end = boundaries[i];
    if (end.time_ps <= start.time_ps || end.number - 1 != start.number) continue;
    steps.push_back({{start.time_ps, end.time_ps}, start.number, thread});
  }
  return steps;
}

// Whether three in four of the steps last from half to twice as long as the median.
bool HaveSteadyPace(const std::vector<Step>& steps) {
  std::vector<int64_t> lengths;
  lengths.reserve(steps.size());
  for (const Step& step : steps) lengths.push_back(step.ps());
  std::sort(lengths.begin(), lengths.end());
  const int64_t median = lengths[lengths.size() / 2];
  const auto usual = std::count_if(lengths.begin(), lengths.end(), [&](int64_t ps) {
    return ps >= median / 2 && ps / 2 <= median;
  });
  return 4 * usual >= 3 * std::ssize(lengths);
}

RepeatedSteps FromPhases(const std::vector<StepActivity>& activities, uint64_t main_thread) {
  std::map<uint64_t, std::vector<StepBoundary>> loads;
  std::map<uint64_t, std::vector<StepBoundary>> passes;
  for (const StepActivity& phase : activities) {
    if (phase.count < 0 || phase.count == INT64_MAX) continue;
    if (phase.kind == StepActivity::Kind::kLoading && phase.has_start) {
      loads[phase.thread].push_back({phase.start_ps, phase.count});
    } else if (phase.kind == StepActivity::Kind::kBackward && phase.has_end) {
      passes[phase.thread].push_back({phase.end_ps, phase.count + 1});
    }
  }
  RepeatedSteps best;
  std::pair<int, size_t> best_merit;
  const auto consider = [&](int trust, StepOrigin origin, std::vector<Step> steps) {
    const std::pair merit(trust, steps.size());
    if (steps.size() < kMinRepeatedSteps || merit <= best_merit) return;
    best_merit = merit;
    best = {origin, std::move(steps), /*are_numbered_by_job=*/true};
  };
  for (const auto& [thread, boundaries] : loads) {
    const bool drives_job = thread == main_thread || passes.contains(thread);
    consider(drives_job ? 4 : 1, StepOrigin::kLoading, StepsBetween(boundaries, thread));
  }
  // With activation checkpoints, autograd's own thread runs many small passes inside each real one.
  for (const auto& [thread, boundaries] : passes) {
    consider(thread == main_thread ? 3 : 2, StepOrigin::kBackward,
             StepsBetween(boundaries, thread));
  }
  return best;
}

}  // namespace

RepeatedSteps RepeatFinder::FromRanges() {
  RepeatedSteps found{.origin = StepOrigin::kNumberedRange,
                      .are_numbered_by_job = true,
                      .may_go_on = ranges_.overflowed()};
  std::map<uint64_t, std::vector<Step>> by_thread;
  for (const Event& range : ranges_.Take()) {
    std::vector<Step>& steps = by_thread[range.thread];
    // A range inside another numbers the parts of a step, such as its micro-batches.
    if (range.ps() == 0 || (!steps.empty() && range.start_ps < steps.back().end_ps)) continue;
    steps.push_back({range, static_cast<int64_t>(range.key), range.thread});
  }
  for (auto& [thread, steps] : by_thread) {
    size_t counting_up = 0;
    for (size_t i = 1; i < steps.size(); ++i) {
      counting_up += steps[i].number - 1 == steps[i - 1].number ? 1 : 0;
    }
    // The stages of a task that runs again and again, "step 1" to "step 3", start over too often.
    const bool are_steps =
        counting_up >= kMinRepeatedSteps && 10 * counting_up >= 9 * (steps.size() - 1);
    if (are_steps && steps.size() > found.steps.size()) found.steps = std::move(steps);
  }
  return found;
}

RepeatedSteps RepeatFinder::FromCollectives() {
  RepeatedSteps found{.origin = StepOrigin::kCollective, .may_go_on = collectives_.overflowed()};
  std::map<std::pair<uint64_t, uint64_t>, std::vector<StepBoundary>> by_kind_and_thread;
  for (const Event& collective : collectives_.Take()) {
    std::vector<StepBoundary>& starts = by_kind_and_thread[{collective.key, collective.thread}];
    starts.push_back({collective.start_ps, std::ssize(starts)});
  }
  for (const auto& [key, starts] : by_kind_and_thread) {
    std::vector<Step> steps = StepsBetween(starts, key.second);
    if (steps.size() < kMinCollectiveSteps || !HaveSteadyPace(steps)) continue;
    // The window's edges make the counts of two that come equally often differ by one. The first
    // kind then wins, so that all ranks choose the same.
    if (found.steps.empty() || steps.size() + 1 < found.steps.size())
      found.steps = std::move(steps);
  }
  return found;
}

RepeatedSteps RepeatFinder::Find(const std::vector<StepActivity>& activities,
                                 uint64_t main_thread) {
  RepeatedSteps found = FromRanges();
  if (found.steps.empty()) found = FromPhases(activities, main_thread);
  if (found.steps.empty()) found = FromCollectives();
  return found.steps.empty() ? RepeatedSteps() : found;
}

}  // namespace planetrace::analysis
