#include "tracer/stacks/tick_schedule.h"

#include <algorithm>
#include <utility>

namespace planetrace::stacks {
namespace {

// The budget is a share of one core, or of all that the job keeps busy. Waking the sampler comes on
// top. The lower share is for the low rates, which run for good.
constexpr double kBudgetShare = 0.015;
constexpr double kLowRateBudgetShare = 0.005;
constexpr uint32_t kHighestLowRateHz = 25;
constexpr double kQuietShare = 0.004;
constexpr double kMostBudgetCores = 16;

// The interval is fitted each second, or sooner once this much CPU has been spent.
constexpr int64_t kFitEveryNs = 1'000'000'000;
constexpr int64_t kFitAfterCostNs = 40'000'000;
constexpr int64_t kLongestIntervalNs = 5'000'000'000;

constexpr int64_t kDrawEveryNs = 2'000'000'000;
constexpr double kLeastOffset = 0.03;
constexpr double kMostOffset = 0.08;

}  // namespace

TickSchedule::TickSchedule(int64_t now_ns)
    : due_ns_(now_ns), last_tick_ns_(now_ns), random_(now_ns), fitted_ns_(now_ns) {
  DrawOffset(now_ns);
}

void TickSchedule::SetRate(uint32_t hz, int64_t now_ns) {
  constexpr uint32_t kMostHz = 1000;
  hz = std::clamp(hz, 1U, kMostHz);
  if (hz == hz_) return;
  hz_ = hz;
  mean_interval_ns_ = AskedIntervalNs();
  due_ns_ = std::min(due_ns_, now_ns + mean_interval_ns_);
}

void TickSchedule::CountTick(int64_t now_ns, const CpuUse& use) {
  const auto span_ns = static_cast<double>(now_ns - std::exchange(last_tick_ns_, now_ns));
  const auto earned_ns = static_cast<int64_t>(span_ns * budget_cores_ * kQuietShare);
  quiet_allowance_ns_ = std::clamp(quiet_allowance_ns_ + earned_ns - use.quiet_ns,
                                   -kMostQuietAllowanceNs, kMostQuietAllowanceNs);
  if (++ticks_ == 0) {
    fitted_ns_ = now_ns;
  } else {
    cost_ns_ += use.tick_ns - use.quiet_ns;
    job_ns_ += use.job_ns;
    if (now_ns - fitted_ns_ >= kFitEveryNs || cost_ns_ >= kFitAfterCostNs) FitToBudget(now_ns);
  }
  if (now_ns - offset_drawn_ns_ >= kDrawEveryNs) DrawOffset(now_ns);
  if (now_ns < due_ns_) return;
  // Counting from when the tick was due keeps the next one independent of what made this one late.
  due_ns_ = LastDueNs(now_ns) + (hz_ > kHighestLowRateHz ? IntervalNs() : DrawIntervalNs());
  // A short draw after a very late tick must not bring on another at once.
  if (due_ns_ <= now_ns) due_ns_ += IntervalNs();
}

void TickSchedule::FitToBudget(int64_t now_ns) {
  const auto elapsed_ns = static_cast<double>(std::max<int64_t>(now_ns - fitted_ns_, 1));
  budget_cores_ = std::clamp(static_cast<double>(job_ns_) / elapsed_ns, 1.0, kMostBudgetCores);
  const double share =
      budget_cores_ * (hz_ > kHighestLowRateHz ? kBudgetShare : kLowRateBudgetShare);
  const double tick_cost_ns = static_cast<double>(cost_ns_) / static_cast<double>(ticks_);
  mean_interval_ns_ =
      std::clamp(static_cast<int64_t>(tick_cost_ns / share), AskedIntervalNs(), kLongestIntervalNs);
  fitted_ns_ = now_ns;
  ticks_ = cost_ns_ = job_ns_ = 0;
}

double TickSchedule::DrawUniform() {
  random_ = random_ * 6364136223846793005 + 1442695040888963407;  // Knuth's generator for MMIX.
  return static_cast<double>(random_ >> 40) / (1 << 24);
}

int64_t TickSchedule::DrawIntervalNs() {
  return static_cast<int64_t>(static_cast<double>(mean_interval_ns_) * (0.5 + DrawUniform()));
}

void TickSchedule::DrawOffset(int64_t now_ns) {
  const double size = kLeastOffset + DrawUniform() * (kMostOffset - kLeastOffset);
  offset_ = offset_ < 0 ? size : -size;
  offset_drawn_ns_ = now_ns;
}

}  // namespace planetrace::stacks
