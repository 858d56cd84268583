#include "client/diagnose/losses/gpu_standstill.h"

#include "client/diagnose/explain/stack_traits.h"
#include "client/scan/gpu_time.h"

namespace planetrace::report {
namespace {

constexpr double kUsualStepsInStuckStep = 3;

double StuckNsOf(const ProcessProfile& process) {
  if (process.steps.empty()) return 0;
  int64_t ps = std::min(process.cut_step_ps, process.in_training.gpu_wall_ps());
  if (!process.has_more_steps) {
    ps = std::min(ps, process.training.end_ps - process.steps.back().end_ps);
  }
  if (ps < LongCall::kMinPs) return 0;
  return ToNs(ps) > kUsualStepsInStuckStep * process.step_times.mean_ns() ? ToNs(ps) : 0;
}

bool HasNothingToDo(explain::StackTraits& traits, const StackAndState& key) {
  if ((traits.MarksOf(key.stack) & explain::kInLoader) != 0) return false;
  // The kernel may hide system calls.
  const bool is_hidden = key.activity == ThreadActivity::kBlocked && key.detail == kNoName;
  if (is_hidden || traits.Sleeps(key) || traits.AwaitsRequest(key)) return true;
  // It may spin instead. A frame further out may be the loop that serves the requests too.
  const SampledStacks& stacks = traits.profile().samples;
  int frames_left = 2;
  for (StackId at = key.stack; at != kNoStack && frames_left > 0; at = stacks[at].caller) {
    if (stacks[at].is_native) continue;
    if (traits.IsNoService(stacks[at].name)) {
      return traits.StateOf(key, explain::Meeting::kNone) != explain::State::kAwaiting;
    }
    --frames_left;
  }
  return false;
}

// The time between its first GPU work and its last in which none of its Python threads has work.
double UnrequestedNsOf(explain::StackTraits& traits, const ProcessProfile& process) {
  Interval active{INT64_MAX, 0};
  for (const GpuUse& gpu : process.gpus) {
    if (!gpu.is_counted) continue;
    active = {std::min(active.start_ps, gpu.active.start_ps),
              std::max(active.end_ps, gpu.active.end_ps)};
  }
  std::vector<const SampleRow*> rows;
  for (const ThreadTimeline& thread : process.threads) {
    for (const SampleRow& row : thread.rows) {
      if (traits.profile().samples[row.key.stack].has_python) rows.push_back(&row);
    }
  }
  std::ranges::sort(rows, {}, &SampleRow::start_ps);
  IntervalUnion sampled;
  IntervalUnion working;
  for (const SampleRow* row : rows) {
    const int64_t start_ps = std::max(row->start_ps, active.start_ps);
    const int64_t end_ps = std::min(row->end_ps, active.end_ps);
    if (start_ps >= end_ps) continue;
    sampled.Add(start_ps, end_ps);
    if (!HasNothingToDo(traits, row->key)) working.Add(start_ps, end_ps);
  }
  return ToNs(sampled.ps() - working.ps());
}

}  // namespace

GpuStandstill MeasureGpuStandstill(const Profile& profile,
                                   std::span<const ProcessProfile> processes) {
  explain::StackTraits traits(profile);
  GpuStandstill sums;
  int gpus = 0;
  for (const ProcessProfile& process : processes) {
    const GpuSplit own = SplitWorkingGpuTime(profile, {&process, 1});
    if (own.gpus == 0) continue;
    gpus += own.gpus;
    sums.stuck_ns += own.gpus * StuckNsOf(process);
    if (process.step_times.count() == 0 && process.cut_step_ps == 0) {
      sums.unrequested_ns += own.gpus * std::min(own.idle_ns, UnrequestedNsOf(traits, process));
    }
  }
  if (gpus == 0) return {};
  return {sums.stuck_ns / gpus, sums.unrequested_ns / gpus};
}

}  // namespace planetrace::report
