#include "proto/analysis/step_finder.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"

namespace planetrace::analysis {
namespace {

// A server may start a thread for each request and mark it as a step, so old lines are forgotten.
constexpr size_t kRememberedStepLines = 4096;

}  // namespace

StepMarker ReadStepMarker(EventDecoder& decoder, const DecodedEvent& event, LineKind line_kind) {
  StepMarker marker{{event.start_ps, event.end_ps}, event.Int(kStepField), line_kind};
  marker.is_profiler_step =
      absl::StartsWith(event.chunk->types[event.row->type].name, kProfilerStepPrefix);
  marker.is_whole = !event.Has(kCutField) && event.selected_ps == event.ps();
  marker.is_shutdown = decoder.names()[decoder.TextOf(event, kCutField)] == "exit";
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

StepFinder::Series& StepFinder::SeriesOf(LineKind kind) {
  return series_.try_emplace(kind, Series{Earliest<Step, StepBefore>(max_steps_)}).first->second;
}

void StepFinder::AddMarker(const StepMarker& marker, uint64_t line, uint64_t thread) {
  if (!first_line_) std::tie(first_line_, first_thread_) = std::pair(line, thread);
  has_several_lines_ = has_several_lines_ || line != *first_line_;
  Series& series = SeriesOf(marker.line_kind);
  series.has_own_markers = series.has_own_markers || !marker.was_found();
  if (marker.is_shutdown) {
    has_shutdown_ = true;
  } else if (!marker.is_whole) {
    series.cut_ps += selected_.OverlapPs(marker.start_ps, marker.end_ps);
  }
  pending_.push_back({marker, line});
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
    Series& series = SeriesOf(marker.line_kind);
    series.times.Add(marker.ps(), budget_);
    series.steps.Add({{marker.start_ps, marker.end_ps}, marker.number});
  }
  for (const PendingMarker& marker : std::span(pending_).first(count)) {
    const Order* decided = last_decided_.Find(marker.line);
    const Order order = OrderOf(marker);
    last_decided_.Put(marker.line, decided == nullptr ? order : std::max(*decided, order));
  }
  pending_.erase(pending_.begin(), pending_.begin() + static_cast<std::ptrdiff_t>(count));
}

// A job's first step often compiles, or starts its loader's workers. Found steps are numbered from
// 0 in every capture, so their first is known to be the job's first only if the capture also holds
// the job's end, as one of a whole run does.
bool StepFinder::IsFirstStepStartUp(const StepSummary& summary) const {
  const std::vector<Step>& steps = summary.steps;
  return std::ssize(steps) >= kEnoughSteps && selected_.start_ps == 0 &&
         steps[0].number < kEarlySteps &&
         (!summary.steps_were_found || summary.exits_after_steps) &&
         ToNs(steps[0].ps()) >= 2 * summary.step_times.PercentileNs(50);
}

StepSummary StepFinder::Finish() {
  DecideEarliest(pending_.size());
  StepSummary summary{.exits_after_steps = has_shutdown_};
  const auto merit = [](const Series& series) {
    return std::pair(series.times.count() > 0 && series.has_own_markers, series.times.count());
  };
  Series* best = nullptr;
  for (auto& [kind, series] : series_) {
    summary.has_more_steps = summary.has_more_steps || series.steps.overflowed();
    if (best == nullptr || merit(*best) < merit(series)) best = &series;
  }
  if (best == nullptr) return summary;
  summary.steps_were_found = !best->has_own_markers;
  summary.step_times = std::move(best->times);
  summary.cut_step_ps = best->cut_ps;
  summary.steps = best->steps.Take();

  // The GPU's work may move the steps, and iterations are told by what the host did in each.
  const bool may_join = summary.steps_were_found && !has_several_lines_ && !summary.has_more_steps;
  const std::vector<Step> on_host = may_join ? summary.steps : std::vector<Step>();
  device_steps_.Retime(summary, budget_);
  if (may_join) JoinIterations(iterations_.FindPattern(on_host, first_thread_), summary, budget_);
  summary.first_step_is_start_up = IsFirstStepStartUp(summary);
  return summary;
}

}  // namespace planetrace::analysis
