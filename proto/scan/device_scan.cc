#include "proto/scan/device_scan.h"

namespace planetrace::report {

void DeviceScan::Add(const DecodedEvent& event, GpuUse& gpu, bool is_imported) {
  const Attribution::Origin* launch = attribution_.LaunchOf(event);
  const NodeId node = attribution_.AddDeviceEvent(event, launch, is_imported);
  if (event.ps() == 0) return;  // It could not be timed, so not even its start can be trusted.
  const Interval work = decoder_.SelectedPartOf(event);
  training_.Advance(work.start_ps);
  const bool is_of_step =
      launch != nullptr ? launch->is_in_step
                        : event.Has(kStepField) && training_.IsLatestStep(event.Int(kStepField));
  if (is_of_step) training_.ExtendTo(work.end_ps);
  const DeviceWorkKind kind = event.device_kind();
  gpu.busy.Add(work.start_ps, work.end_ps);
  idle_.AddGpuWork(event, work.end_ps);
  gpu.active = {std::min(gpu.active.start_ps, work.start_ps),
                std::max(gpu.active.end_ps, work.end_ps)};
  if (kind != DeviceWorkKind::kCopy) gpu.compute_or_communication.Add(work.start_ps, work.end_ps);
  // A collective's kernel lasts as long as it waits for other ranks, so it explains no lateness.
  if (kind == DeviceWorkKind::kCommunication) {
    return gpu.overlaps.AddCommunication(event, max_kept_);
  }
  if (kind == DeviceWorkKind::kCompute) {
    gpu.overlaps.AddCompute(event, max_kept_);
    gpu.compute.Add(work.start_ps, work.end_ps);
    CountLaunch(event, launch);
  }
  if (node >= kernel_ps_.size()) kernel_ps_.resize(node + 1);
  if (!has_steps_ || is_of_step || training_.IsInStep(work.start_ps)) {
    kernel_ps_[node] += event.selected_ps;
  } else {
    since_last_step_ps_[node] += event.selected_ps;
  }
}

// Not every trace gives a graph's kernels its id, or holds its launch, but they do share that
// launch's correlation id.
inline void DeviceScan::CountLaunch(const DecodedEvent& kernel, const Attribution::Origin* launch) {
  const uint64_t correlation = kernel.Has(kCorrelationField) ? kernel.Bits(kCorrelationField) : 0;
  const bool shares_launch =
      std::exchange(last_correlation_, correlation) == correlation && correlation != 0;
  const bool is_of_graph = shares_launch || (launch != nullptr && launch->is_graph) ||
                           (kernel.Has(kGraphField) && kernel.Bits(kGraphField) != 0);
  ++process_.kernels;
  if (!is_of_graph && kernel.ps() < kLaunchCostPs) ++process_.brief_launches;
}

void DeviceScan::AddStep(const Interval& step) {
  if (!std::exchange(has_steps_, true)) kernel_ps_.clear();
  for (const auto& [node, ps] : std::exchange(since_last_step_ps_, {})) kernel_ps_[node] += ps;
  if (step.start_ps < first_step_end_ps_) {
    first_step_end_ps_ = std::min(first_step_end_ps_, step.end_ps);  // Inner steps win over outer.
  } else if (std::exchange(first_step_end_ps_, 0) != 0) {
    first_step_ps_ = kernel_ps_;
  }
}

std::vector<int64_t> DeviceScan::TakeKernelTimes() {
  if (process_.first_step_is_start_up) {
    for (size_t i = 0; i < first_step_ps_.size(); ++i) kernel_ps_[i] -= first_step_ps_[i];
  }
  return std::move(kernel_ps_);
}

}  // namespace planetrace::report
