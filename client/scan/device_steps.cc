#include "client/scan/device_steps.h"

#include "absl/container/flat_hash_map.h"

namespace planetrace::report {

void DeviceSteps::Add(int64_t step_number, const Interval& work) {
  constexpr size_t kMaxOverlapping = 4;
  for (size_t i = work_.size(); i > 0 && i + kMaxOverlapping > work_.size(); --i) {
    Step& known = work_[i - 1];
    if (known.number != step_number) continue;
    known.end_ps = std::max(known.end_ps, work.end_ps);
    return;
  }
  if (work_.size() <= max_kept_) work_.push_back({work, step_number});
}

// Null for a step with none. A number comes round again when each epoch counts from zero.
std::vector<const Step*> DeviceSteps::WorkOf(const std::vector<Step>& steps) {
  const auto by_number = [](const Step& a, const Step& b) {
    return std::pair(a.number, a.start_ps) < std::pair(b.number, b.start_ps);
  };
  std::sort(work_.begin(), work_.end(), by_number);
  std::vector<const Step*> found(steps.size());
  absl::flat_hash_map<int64_t, int64_t> next_start_ps;
  for (size_t i = steps.size(); i-- > 0;) {
    const Step& step = steps[i];
    int64_t& next_ps = next_start_ps.try_emplace(step.number, INT64_MAX).first->second;
    const auto work = std::lower_bound(work_.begin(), work_.end(), step, by_number);
    if (work != work_.end() && work->number == step.number && work->start_ps < next_ps) {
      found[i] = &*work;
    }
    next_ps = step.start_ps;
  }
  return found;
}

bool DeviceSteps::Retime(ProcessProfile& process, MemoryBudget& budget) {
  std::vector<Step>& steps = process.steps;
  if (work_.empty() || process.step_times.count() != std::ssize(steps)) return false;
  const std::vector<const Step*> work = WorkOf(steps);
  bool runs_ahead = false;
  size_t last_with_work = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (work[i] == nullptr) continue;
    last_with_work = i;
    runs_ahead = runs_ahead || (i + 1 < steps.size() && work[i]->end_ps > steps[i + 1].end_ps);
  }
  if (!runs_ahead) return false;

  // The first step's work may wait behind that of steps before the capture.
  int64_t busy_until_ps = work[0] != nullptr ? work[0]->start_ps : INT64_MIN;
  for (size_t i = 0; i <= last_with_work; ++i) {
    Step& step = steps[i];
    step.start_ps = std::max(step.start_ps, busy_until_ps);
    step.end_ps = std::max({step.start_ps, step.end_ps, work[i] != nullptr ? work[i]->end_ps : 0});
    busy_until_ps = step.end_ps;
  }
  if (last_with_work + 1 < steps.size()) {
    process.cut_step_ps += steps[last_with_work].ps();
    steps.resize(last_with_work);
  }
  process.step_times = {};
  for (const Step& step : steps) process.step_times.Add(step.ps(), budget);
  return true;
}

}  // namespace planetrace::report
