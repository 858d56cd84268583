#include "proto/analysis/device_steps.h"

#include <span>
#include <tuple>

#include "absl/container/flat_hash_map.h"

namespace planetrace::analysis {
namespace {

constexpr size_t kMinKeptKernelBursts = 1 << 14;
constexpr int64_t kKernelGapPs = 100'000'000;

// Returns when the work of each step ran, by start. A number comes round again when each epoch
// counts from zero, so work belongs to an earlier step of its number only if that is a recent one.
std::vector<Step> WorkBySteps(std::vector<Burst> bursts) {
  constexpr size_t kMaxOverlappingSteps = 4;
  std::sort(bursts.begin(), bursts.end(), [](const Burst& a, const Burst& b) {
    return std::tie(a.start_ps, a.key) < std::tie(b.start_ps, b.key);
  });
  std::vector<Step> work;
  for (const Burst& burst : bursts) {
    const std::span<Step> recent =
        std::span(work).last(std::min(work.size(), kMaxOverlappingSteps));
    const auto same = std::find_if(recent.begin(), recent.end(),
                                   [&](const Step& step) { return step.number == burst.key; });
    if (same == recent.end()) {
      work.push_back({{burst.start_ps, burst.end_ps}, burst.key});
    } else {
      same->end_ps = std::max(same->end_ps, burst.end_ps);
    }
  }
  return work;
}

// For each step, the first work of its number that starts after it does, and before the next step
// of that number. It is null if there is none.
std::vector<const Step*> FindWorkOf(const std::vector<Step>& steps, std::vector<Step>& all_work) {
  const auto by_number = [](const Step& a, const Step& b) {
    return std::pair(a.number, a.start_ps) < std::pair(b.number, b.start_ps);
  };
  std::sort(all_work.begin(), all_work.end(), by_number);
  std::vector<const Step*> found(steps.size());
  absl::flat_hash_map<int64_t, int64_t> next_start_ps;
  for (size_t i = steps.size(); i-- > 0;) {
    const Step& step = steps[i];
    int64_t& next_ps = next_start_ps.try_emplace(step.number, INT64_MAX).first->second;
    const auto work = std::lower_bound(all_work.begin(), all_work.end(), step, by_number);
    if (work != all_work.end() && work->number == step.number && work->start_ps < next_ps) {
      found[i] = &*work;
    }
    next_ps = step.start_ps;
  }
  return found;
}

}  // namespace

DeviceSteps::DeviceSteps(size_t max_steps)
    : work_(std::max(2 * max_steps, kMinKeptKernelBursts), kKernelGapPs) {}

void DeviceSteps::Retime(StepSummary& summary, MemoryBudget& budget) {
  std::vector<Step>& steps = summary.steps;
  std::optional<std::vector<Burst>> bursts = work_.Take();
  if (!bursts || summary.step_times.count() != std::ssize(steps)) return;
  std::vector<Step> all_work = WorkBySteps(*std::move(bursts));
  const std::vector<const Step*> work = FindWorkOf(steps, all_work);
  size_t last_with_work = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (work[i] == nullptr) continue;
    last_with_work = i;
    if (i + 1 < steps.size() && work[i]->end_ps > steps[i + 1].end_ps) {
      summary.runs_ahead_of_gpu = true;
    }
  }
  if (!summary.runs_ahead_of_gpu) return;

  // The first step's work may wait behind that of steps before the capture.
  int64_t busy_until_ps = work[0] != nullptr ? work[0]->start_ps : INT64_MIN;
  for (size_t i = 0; i <= last_with_work; ++i) {
    Step& step = steps[i];
    step.start_ps = std::max(step.start_ps, busy_until_ps);
    step.end_ps = std::max({step.start_ps, step.end_ps, work[i] != nullptr ? work[i]->end_ps : 0});
    busy_until_ps = step.end_ps;
  }
  if (last_with_work + 1 < steps.size()) {
    summary.cut_step_ps += steps[last_with_work].ps();
    steps.resize(last_with_work);
  }
  summary.step_times = {};
  for (const Step& step : steps) summary.step_times.Add(step.ps(), budget);
}

}  // namespace planetrace::analysis
