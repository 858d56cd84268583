#include "client/scan/step_scan.h"

#include <utility>

#include "absl/strings/match.h"

namespace planetrace::report {
namespace {

// Which steps make up an iteration: `period` of them, starting with the one at `first`.
struct Rhythm {
  size_t first = 0;
  size_t period = 1;
};

// A period of 1 unless the sign comes in every nth step, without exception.
Rhythm RhythmOf(const std::vector<uint8_t>& signs, StepScan::Sign sign) {
  constexpr size_t kMaxPeriod = 8;
  constexpr size_t kMinIterations = 3;
  const auto has_sign = [&](uint8_t bits) { return (bits & sign) != 0; };
  const auto first = std::find_if(signs.begin(), signs.end(), has_sign);
  if (first == signs.end()) return {};
  const Rhythm rhythm{static_cast<size_t>(first - signs.begin()),
                      static_cast<size_t>(std::find_if(first + 1, signs.end(), has_sign) - first)};
  if (rhythm.period > kMaxPeriod || signs.size() < kMinIterations * rhythm.period) return {};
  for (size_t i = 0; i < signs.size(); ++i) {
    if (has_sign(signs[i]) != (i % rhythm.period == rhythm.first)) return {};
  }
  return rhythm;
}

}  // namespace

StepScan::StepScan(Profile& profile, ProcessProfile& process, SightingReader& reader,
                   TrainingTime& training, size_t max_kept)
    : profile_(profile),
      process_(process),
      reader_(reader),
      training_(training),
      max_kept_(max_kept) {}

void StepScan::AddStep(const Sighting& step) {
  const LineKind kind = step.event->track->line.kind;
  const bool is_profiler_step = absl::StartsWith(step.event->name(), kProfilerStepPrefix);
  const bool is_found = kind == LineKind::kSteps && !is_profiler_step;
  Series& series = series_[kind];
  series.were_found = is_found;
  HeldStep& held = held_[step.event->track->index];
  if (step.start_ps >= held.step.end_ps) Keep(held);
  held = {.kind = kind};
  if (is_found) signs_ = 0;

  // After its last optimizer step a job saves and shuts down, which is no step at all.
  if (profile_.names[reader_.TextOf(step, kCutField)] == "exit") {
    process_.exits_after_steps = follows_exit_ = true;
    return;
  }
  const int64_t number = step.Int(kStepField);
  if (step.Has(kCutField) || step.selected_ps < step.ps()) {
    series.cut_ps += step.selected_ps;
  } else {
    held.step = {{step.start_ps, step.end_ps}, number};
  }

  // Within one window of PyTorch's profiler, each step begins as the one before it ends.
  constexpr int64_t kMinPausePs = 1'000'000'000;
  const bool is_next = number > latest_number_ && number - 1 == latest_number_;
  const bool follows_pause =
      std::exchange(follows_exit_, false) ||
      (is_profiler_step && (!is_next || step.start_ps - steps_end_ps_ >= kMinPausePs));
  const int64_t start_ps = std::max(step.start_ps, reader_.selected().start_ps);
  training_.AddStep({start_ps, start_ps + step.selected_ps}, follows_pause);
  steps_end_ps_ = std::max(steps_end_ps_, step.end_ps);
  latest_number_ = number;
}

void StepScan::Keep(const HeldStep& held) {
  if (held.step.ps() == 0) return;
  Series& series = series_[held.kind];
  series.times.Add(held.step.ps(), profile_.step_budget);
  if (series.steps.size() == max_kept_) {
    hit_limit_ = true;
    return;
  }
  series.steps.push_back(held.step);
  if (series.were_found) series.signs.push_back(signs_);
}

// A tracer finds steps by an optimizer's calls, of which an iteration can have several: one batch
// may get several updates, and a session may have a step for every optimizer.
void StepScan::JoinPartsOfIterations(const std::vector<uint8_t>& signs) {
  std::vector<Step>& steps = process_.steps;
  if (held_.size() > 1 || hit_limit_ || signs.size() < steps.size()) return;
  Rhythm rhythm = RhythmOf(signs, kLoadsBatch);
  if (rhythm.period == 1) rhythm = RhythmOf(signs, kRunsBackward);
  if (rhythm.period == 1) return;
  std::vector<Step> iterations;
  process_.step_times = {};
  for (const Step& step : steps) process_.cut_step_ps += step.ps();
  for (size_t i = rhythm.first; i + rhythm.period <= steps.size(); i += rhythm.period) {
    const Interval time{steps[i].start_ps, steps[i + rhythm.period - 1].end_ps};
    iterations.push_back({time, steps[i].number / static_cast<int64_t>(rhythm.period)});
    process_.step_times.Add(time.ps(), profile_.step_budget);
    for (size_t j = i; j < i + rhythm.period; ++j) process_.cut_step_ps -= steps[j].ps();
  }
  steps = std::move(iterations);
}

// A job's first step often compiles, or starts its loader's workers. Found steps are numbered from
// 0 in every capture, so theirs is only known to be the job's first if the capture holds its end.
bool StepScan::IsFirstStepStartUp() const {
  const std::vector<Step>& steps = process_.steps;
  return std::ssize(steps) >= kEnoughSteps && reader_.selected().start_ps == 0 &&
         steps[0].number < kEarlySteps &&
         (!process_.steps_were_found || process_.exits_after_steps) &&
         ToNs(steps[0].ps()) >= 2 * process_.step_times.PercentileNs(50);
}

void StepScan::Finish() {
  for (const auto& [track, held] : held_) Keep(held);
  // The user's own steps come before those that a tracer found.
  const auto merit = [](const auto& entry) {
    const int64_t count = entry.second.times.count();
    return std::pair(count > 0 && !entry.second.were_found, count);
  };
  const auto best = std::max_element(series_.begin(), series_.end(),
                                     [&](auto& a, auto& b) { return merit(a) < merit(b); });
  if (best == series_.end()) return;
  Series& series = best->second;
  process_.steps_were_found = series.were_found;
  process_.step_times = std::move(series.times);
  process_.cut_step_ps = series.cut_ps;
  process_.steps = std::move(series.steps);
  std::stable_sort(process_.steps.begin(), process_.steps.end(),
                   [](const Step& a, const Step& b) { return a.start_ps < b.start_ps; });
  process_.runs_ahead_of_gpu = device_steps_.Retime(process_, profile_.step_budget);
  if (series.were_found) JoinPartsOfIterations(series.signs);
  process_.first_step_is_start_up = IsFirstStepStartUp();
  for (const Step& step : process_.steps) {
    profile_.step_times.Add(step.ps(), profile_.step_budget);
  }
}

}  // namespace planetrace::report
