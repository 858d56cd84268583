#include "proto/analysis/step_finder.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "proto/xplane/cuts.h"
#include "proto/xplane/training_stats.h"

namespace planetrace::analysis {
namespace {

// A server may start a thread for each request and mark it as a step, so old lines are forgotten.
constexpr size_t kRememberedStepLines = 4096;

// For a marker of a kSteps line. One that names no origin is from an importer or from an agent of
// the first release, which both count the optimizer's calls from the start of the recording.
void ReadStepOrigin(const DecodedEvent& event, StepMarker& marker) {
  const std::optional<StatValue> code = event.chunk->FindStat(*event.row, stat::kStepOrigin);
  marker.origin = StepOrigin::kOptimizer;
  marker.has_local_number = !code || event.chunk->FindStat(*event.row, stat::kCountedFrom);
  for (const StepOrigin origin :
       {StepOrigin::kMarker, StepOrigin::kNumberedRange, StepOrigin::kJit, StepOrigin::kLoading,
        StepOrigin::kBackward, StepOrigin::kCollective}) {
    if (code && code->text == CodeOf(origin)) marker.origin = origin;
  }
}

}  // namespace

StepMarker ReadStepMarker(EventDecoder& decoder, const DecodedEvent& event, LineKind line_kind) {
  StepMarker marker{{event.start_ps, event.end_ps}, event.Int(kStepField), line_kind};
  marker.is_profiler_step =
      absl::StartsWith(event.chunk->types[event.row->type].name, kProfilerStepPrefix);
  marker.is_whole = !event.Has(kCutField) && event.selected_ps == event.ps();
  marker.is_shutdown = decoder.names()[decoder.TextOf(event, kCutField)] == kCutAtExit;
  if (line_kind == LineKind::kSteps && !marker.is_profiler_step) ReadStepOrigin(event, marker);
  return marker;
}

StepFinder::StepFinder(const Interval& selected, size_t max_steps, size_t max_pending,
                       MemoryBudget& budget)
    : selected_(selected),
      max_steps_(max_steps),
      max_pending_(max_pending),
      budget_(budget),
      last_decided_(kRememberedStepLines) {}

StepFinder::Order StepFinder::OrderOf(const StepMarker& marker) {
  return {marker.start_ps, -marker.end_ps, marker.is_whole, marker.number};
}

StepFinder::Series& StepFinder::SeriesOf(const StepMarker& marker) {
  const std::pair key(marker.line_kind, marker.origin);
  return series_.try_emplace(key, Series{Earliest<Step, StepBefore>(max_steps_)}).first->second;
}

void StepFinder::AddMarker(const StepMarker& marker, uint64_t line, uint64_t thread) {
  if (!first_line_) std::tie(first_line_, first_thread_) = std::pair(line, thread);
  has_several_lines_ = has_several_lines_ || line != *first_line_;
  Series& series = SeriesOf(marker);
  series.has_own_markers = marker.origin == StepOrigin::kMarker;
  series.has_local_numbers = series.has_local_numbers || marker.has_local_number;
  if (marker.is_shutdown) {
    has_shutdown_ = true;
  } else if (!marker.is_whole) {
    series.cut_ps += selected_.OverlapPs(marker.start_ps, marker.end_ps);
  }
  pending_.push_back({marker, line, thread});
}

void StepFinder::EndChunk() {
  if (pending_.size() >= max_pending_) DecideEarliest(pending_.size() - max_pending_ / 2);
}

bool StepFinder::EnclosesDecidedMarker(const PendingMarker& marker) const {
  const Order* decided = last_decided_.Find(marker.line);
  return decided != nullptr && OrderOf(marker) < *decided && std::get<0>(*decided) < marker.end_ps;
}

// A marker is a step if it is whole, and the next one of its line does not start inside it.
void StepFinder::DecideEarliest(size_t count) {
  std::sort(pending_.begin(), pending_.end(),
            [](const StepMarker& a, const StepMarker& b) { return OrderOf(a) < OrderOf(b); });
  absl::flat_hash_map<uint64_t, int64_t> next_start_ps;  // By line.
  for (size_t i = pending_.size(); i-- > 0;) {
    const PendingMarker& marker = pending_[i];
    int64_t& next_ps = next_start_ps.try_emplace(marker.line, INT64_MAX).first->second;
    const bool is_outer = std::exchange(next_ps, marker.start_ps) < marker.end_ps;
    if (i >= count || is_outer || !marker.is_whole || marker.ps() == 0) continue;
    if (EnclosesDecidedMarker(marker)) continue;
    Series& series = SeriesOf(marker);
    series.times.Add(marker.ps(), budget_);
    series.steps.Add({{marker.start_ps, marker.end_ps}, marker.number, marker.thread});
  }
  for (const PendingMarker& marker : std::span(pending_).first(count)) {
    const Order* decided = last_decided_.Find(marker.line);
    const Order order = OrderOf(marker);
    last_decided_.Put(marker.line, decided == nullptr ? order : std::max(*decided, order));
  }
  pending_.erase(pending_.begin(), pending_.begin() + static_cast<std::ptrdiff_t>(count));
}

// A job's first step often compiles, or starts its loader's workers. Where steps are numbered from
// 0 in every capture, the first is known to be the job's first only if the capture also holds the
// job's end, as one of a whole run does.
bool StepFinder::IsFirstStepStartUp(const StepSummary& summary) const {
  const std::vector<Step>& steps = summary.steps;
  return std::ssize(steps) >= kEnoughSteps && selected_.start_ps == 0 &&
         steps[0].number < kEarlySteps &&
         (!summary.step_numbers_are_local || summary.exits_after_steps) &&
         ToNs(steps[0].ps()) >= 2 * summary.step_times.PercentileNs(50);
}

void StepFinder::TakeMarkedSteps(StepSummary& summary) {
  const auto merit = [](const Series& series) {
    return std::tuple(series.times.count() > 0 && series.has_own_markers, series.times.count(),
                      series.cut_ps);
  };
  Series* best = nullptr;
  for (auto& [key, series] : series_) {
    summary.has_more_steps = summary.has_more_steps || series.steps.overflowed();
    if (best != nullptr && merit(series) <= merit(*best)) continue;
    best = &series;
    summary.step_origin = key.second;
  }
  if (best == nullptr) return;
  summary.steps_were_found = !best->has_own_markers;
  summary.step_numbers_are_local = best->has_local_numbers;
  summary.step_times = std::move(best->times);
  summary.cut_step_ps = best->cut_ps;
  summary.steps = best->steps.Take();
}

void StepFinder::TakeRepeatedSteps(RepeatedSteps found, StepSummary& summary) {
  if (found.steps.empty()) return;
  for (const Step& step : found.steps) summary.step_times.Add(step.ps(), budget_);
  summary.step_origin = found.origin;
  summary.steps_were_found = true;
  summary.step_numbers_are_local = !found.are_numbered_by_job;
  summary.has_more_steps =
      found.may_go_on || activities_.overflowed() || found.steps.size() > max_steps_;
  found.steps.resize(std::min(found.steps.size(), max_steps_));
  found.steps.shrink_to_fit();
  summary.steps = std::move(found.steps);
}

StepSummary StepFinder::Finish(uint64_t main_thread, std::span<const Collective> collectives) {
  DecideEarliest(pending_.size());
  StepSummary summary{.exits_after_steps = has_shutdown_};
  const std::vector<StepActivity> activities = activities_.Take();
  TakeMarkedSteps(summary);
  if (series_.empty()) TakeRepeatedSteps(repeats_.Find(activities, main_thread), summary);

  // The GPU's work may move the steps, while their parts and iterations are told by what the host
  // did in each.
  std::vector<Step>& steps = summary.steps;
  if (!activities.empty()) {
    const int64_t known_until_ps =
        activities_.overflowed() ? activities.back().start_ps : INT64_MAX;
    const auto unknown = std::find_if(
        steps.begin(), steps.end(), [&](const Step& step) { return step.end_ps > known_until_ps; });
    summary.steps_with_parts = static_cast<size_t>(unknown - steps.begin());
    MeasureStepParts(activities, std::span(steps).first(summary.steps_with_parts));
    MeasurePhasesInCollectives(activities, collectives, summary);
  }
  const bool may_join = summary.step_origin == StepOrigin::kOptimizer && !has_several_lines_ &&
                        !summary.has_more_steps;
  const std::vector<Step> on_host = may_join ? steps : std::vector<Step>();
  device_steps_.Retime(summary, budget_);
  summary.steps_with_parts = std::min(summary.steps_with_parts, steps.size());
  if (may_join) JoinIterations(iterations_.FindPattern(on_host, first_thread_), summary, budget_);
  summary.first_step_is_start_up = IsFirstStepStartUp(summary);
  return summary;
}

}  // namespace planetrace::analysis
