#include "proto/scan/own_cost.h"

#include <cmath>

namespace planetrace::report {
namespace {

// How the price of one kind of event follows from their spacing. tests/bench/own_cost.py checks it.
struct PriceRule {
  double median_gaps;  // A little over what was measured, since too low a price blames a rank.
  double least_ps;
  // Events that are never close together show only that the price is below their spacing.
  double most_ps;
  double usual_ps;  // For too few events to tell.
};
constexpr PriceRule kCallPrice{
    .median_gaps = 1.25, .least_ps = 50e3, .most_ps = 500e3, .usual_ps = 250e3};
constexpr PriceRule kOperatorPrice{
    .median_gaps = 1.25, .least_ps = 300e3, .most_ps = 1200e3, .usual_ps = 1000e3};

double PricePs(const EventSpacing& spacing, const PriceRule& rule) {
  const std::optional<double> gap_ps = spacing.MedianPs();
  if (!gap_ps) return rule.usual_ps;
  return std::clamp(rule.median_gaps * *gap_ps, rule.least_ps, rule.most_ps);
}

// Events are dropped in runs, while the buffer is full, so they belong to the steps that show the
// fewest. This raises those to one level, as far as `dropped_ps` goes and at most to `limit_ps`.
void FillInDropped(double dropped_ps, double limit_ps, std::span<int64_t> step_ps) {
  std::vector<int64_t> sorted(step_ps.begin(), step_ps.end());
  std::sort(sorted.begin(), sorted.end());
  double sum_ps = dropped_ps;
  double level_ps = 0;
  for (size_t i = 0; i < sorted.size() && (i == 0 || static_cast<double>(sorted[i]) < level_ps);
       ++i) {
    sum_ps += static_cast<double>(sorted[i]);
    level_ps = sum_ps / static_cast<double>(i + 1);
  }
  const int64_t filled_ps = std::llround(std::min(level_ps, limit_ps));
  for (int64_t& ps : step_ps) ps = std::max(ps, filled_ps);
}

}  // namespace

std::vector<Step> StepsWithGaps(const ProcessProfile& process) {
  std::vector<Step> steps = process.steps;
  // The loading outside whole steps is known only as a sum, which is spread over that time.
  double outside_ns = ToNs(process.in_training.wall_ps);
  double loading_ns = ToNs(process.in_training.loader_ps);
  for (size_t i = process.first_step_is_start_up ? 1 : 0; i < steps.size(); ++i) {
    outside_ns -= ToNs(steps[i].ps());
    loading_ns -= ToNs(steps[i].parts.loading_ps);
  }
  const double loading_share = outside_ns > 0 ? std::clamp(loading_ns / outside_ns, 0.0, 1.0) : 0;
  for (size_t i = 1; i < steps.size(); ++i) {
    Step& step = steps[i];
    const Step& before = steps[i - 1];
    const int64_t gap_ps = step.start_ps - before.end_ps;
    if (gap_ps <= 0 || step.number <= before.number || step.number - 1 != before.number) continue;
    step.start_ps = before.end_ps;
    step.parts.loading_ps += std::llround(loading_share * static_cast<double>(gap_ps));
  }
  return steps;
}

// A step keeps only how long it loaded for. Loading is taken to be its first phase, as it is in a
// loop over a DataLoader.
Interval OwnCostMeter::LoadingOf(const Step& step) const {
  const auto first = std::partition_point(phase_starts_.begin(), phase_starts_.end(),
                                          [&](int64_t ps) { return ps < step.start_ps; });
  const int64_t start_ps = std::clamp(first == phase_starts_.end() ? step.start_ps : *first,
                                      step.start_ps, std::max(step.start_ps, step.end_ps));
  return {start_ps, start_ps + std::min(step.parts.loading_ps, step.end_ps - start_ps)};
}

void OwnCostMeter::Finish(const v1::Process& record, ProcessProfile& process) const {
  OwnCost& cost = process.own_cost;
  cost.has_calls = driver_calls_.count() + background_calls_.count() > 0;
  cost.has_operators = operators_.count() > 0;
  if (process.is_imported || !(cost.has_calls || cost.has_operators)) return;
  cost.traced = {std::max(process.seen.start_ps, process.history_until_ps), process.seen.end_ps};
  if (cost.traced.ps() <= 0) return;

  const double call_ps = PricePs(call_spacing_, kCallPrice);
  const double operator_ps = PricePs(operator_spacing_, kOperatorPrice);
  const auto driver_ps = [&](const Interval& time) {
    return driver_calls_.CountIn(time) * call_ps + operators_.CountIn(time) * operator_ps;
  };
  // A session does not say which events were dropped, so they are taken to be like those it has.
  const double dropped_for_each = static_cast<double>(record.dropped()) /
                                  static_cast<double>(std::max<uint64_t>(record.events(), 1));
  const auto with_dropped = [&](double ps) {
    return std::llround(
        std::min(ps * (1 + dropped_for_each), static_cast<double>(cost.traced.ps())));
  };
  const double kept_ps = driver_ps(cost.traced);
  cost.driver_ps = with_dropped(kept_ps);
  cost.background_ps = with_dropped(background_calls_.CountIn(cost.traced) * call_ps);

  cost.step_ps.reserve(process.steps.size());
  double loading_ps = 0;
  int64_t most_ps = 0;
  size_t untraced = 0;
  for (const Step& step : StepsWithGaps(process)) {
    most_ps = std::max(most_ps, cost.step_ps.emplace_back(std::llround(driver_ps(step))));
    loading_ps += driver_ps(LoadingOf(step));
    untraced += step.start_ps < process.history_until_ps ? 1 : 0;
  }
  cost.loading_ps = with_dropped(loading_ps);
  if (record.dropped() == 0) return;
  // Without the limit, all that was dropped while the job started up would go to its steps.
  FillInDropped(kept_ps * dropped_for_each,
                static_cast<double>(with_dropped(static_cast<double>(most_ps))),
                std::span(cost.step_ps).subspan(untraced));
}

}  // namespace planetrace::report
