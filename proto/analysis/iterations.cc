#include "proto/analysis/iterations.h"

#include <algorithm>

namespace planetrace::analysis {
namespace {

// However few steps are kept, each may have many micro-batches.
constexpr size_t kMinKeptIterationEvents = 1 << 14;
// Less than this is too short for a step to fit in.
constexpr int64_t kBackwardGapPs = 1'000'000;

// For each step, whether one of the events, which are by start and do not overlap, is in it.
std::vector<bool> StepsWithAny(const std::vector<Step>& steps, const std::vector<Burst>& events) {
  std::vector<bool> has_any;
  auto event = events.begin();
  for (const Step& step : steps) {
    while (event != events.end() && event->end_ps < step.start_ps) ++event;
    has_any.push_back(event != events.end() && event->start_ps < step.end_ps);
  }
  return has_any;
}

// The period is 1 unless exactly every nth step is marked, without exception.
IterationPattern PatternOf(const std::vector<bool>& is_marked) {
  constexpr size_t kMaxPeriod = 8;
  constexpr size_t kMinIterations = 3;
  const auto first = std::find(is_marked.begin(), is_marked.end(), true);
  if (first == is_marked.end()) return {};
  const auto second = std::find(first + 1, is_marked.end(), true);
  const IterationPattern pattern{static_cast<size_t>(first - is_marked.begin()),
                                 static_cast<size_t>(second - first)};
  if (pattern.period > kMaxPeriod || is_marked.size() < kMinIterations * pattern.period) return {};
  for (size_t i = 0; i < is_marked.size(); ++i) {
    if (is_marked[i] != (i % pattern.period == pattern.first)) return {};
  }
  return pattern;
}

}  // namespace

IterationFinder::IterationFinder(size_t max_steps)
    : loader_calls_(std::max(max_steps, kMinKeptIterationEvents)),
      backward_ops_(std::max(max_steps, kMinKeptIterationEvents), kBackwardGapPs) {}

IterationPattern IterationFinder::FindPattern(const std::vector<Step>& steps,
                                              uint64_t step_thread) {
  std::vector<Burst> loads;
  for (const auto& [start_ps, thread] : loader_calls_.Take()) {
    if (!thread || *thread == step_thread) loads.push_back({{start_ps, start_ps}});
  }
  const IterationPattern by_loads = PatternOf(StepsWithAny(steps, loads));
  if (by_loads.period > 1) return by_loads;
  const std::optional<std::vector<Burst>> backward = backward_ops_.Take();
  return backward ? PatternOf(StepsWithAny(steps, *backward)) : IterationPattern();
}

void JoinIterations(const IterationPattern& pattern, StepSummary& summary, MemoryBudget& budget) {
  if (pattern.period == 1) return;
  std::vector<Step>& steps = summary.steps;
  std::vector<Step> iterations;
  summary.step_times = {};
  for (const Step& step : steps) summary.cut_step_ps += step.ps();
  for (size_t i = pattern.first; i + pattern.period <= steps.size(); i += pattern.period) {
    const Interval time{steps[i].start_ps, steps[i + pattern.period - 1].end_ps};
    iterations.push_back(
        {time, steps[i].number / static_cast<int64_t>(pattern.period), steps[i].thread});
    summary.step_times.Add(time.ps(), budget);
    for (size_t j = i; j < i + pattern.period; ++j) {
      summary.cut_step_ps -= steps[j].ps();
      iterations.back().parts += steps[j].parts;
    }
  }
  const size_t joined_with_parts =
      std::max(summary.steps_with_parts, pattern.first) - pattern.first;
  summary.steps_with_parts = joined_with_parts / pattern.period;
  steps = std::move(iterations);
}

}  // namespace planetrace::analysis
