#include "server/counters/gpu_activity.h"

#include <cmath>

#include "proto/base/contract.h"

namespace planetrace {
namespace {

// The card refreshes its counts every 100 ms, and samples must be further apart than that.
constexpr std::chrono::milliseconds kMinGpmInterval(190);

constexpr std::pair<unsigned, const char*> kGpmMetrics[] = {{2, "SM activity (%)"},
                                                            {3, "SM occupancy (%)"},
                                                            {5, "tensor activity (%)"},
                                                            {10, "memory bandwidth (%)"}};

struct GpmSupport {
  unsigned version = 1;
  unsigned is_supported = 0;
};
struct GpmMetric {
  unsigned id;
  int result;
  double value;
  const char* names[3];
};
struct GpmQuery {
  unsigned version = 1;
  unsigned count = 0;
  void* earlier = nullptr;
  void* later = nullptr;
  GpmMetric metrics[512] =
      {};  // Each release makes it longer, under the same version: 210 in 12.9.
};

}  // namespace

GpuActivity::GpuActivity(const nvml::Library& nvml, nvml::Device card, nvml::Device instance)
    : nvml_(nvml), card_(card) {
  GpmSupport support;
  if (Environment("PLANETRACE_GPM") == "0" ||
      !nvml_.Get("nvmlGpmQueryDeviceSupport", card, &support) || support.is_supported == 0) {
    return;
  }
  if (instance != card &&
      !nvml_.Get("nvmlDeviceGetGpuInstanceId", instance, &instance_id_.emplace())) {
    return;
  }
  if (nvml_.Get("nvmlGpmSampleAlloc", &earlier_)) nvml_.Call("nvmlGpmSampleAlloc", &later_);
}

GpuActivity::~GpuActivity() {
  for (void* sample : {earlier_, later_}) {
    if (sample != nullptr) nvml_.Call("nvmlGpmSampleFree", sample);
  }
}

void GpuActivity::Read(std::vector<Reading>& values) {
  const auto now = std::chrono::steady_clock::now();
  if (later_ == nullptr || (sampled_at_ && now - *sampled_at_ < kMinGpmInterval)) return;
  std::swap(earlier_, later_);
  if (instance_id_ ? !nvml_.Get("nvmlGpmMigSampleGet", card_, *instance_id_, later_)
                   : !nvml_.Get("nvmlGpmSampleGet", card_, later_)) {
    sampled_at_.reset();
    return;
  }
  if (!std::exchange(sampled_at_, std::chrono::steady_clock::now())) return;
  GpmQuery query{.earlier = earlier_, .later = later_};
  for (const auto& [id, name] : kGpmMetrics) query.metrics[query.count++].id = id;
  if (!nvml_.Get("nvmlGpmMetricsGet", &query)) return;
  for (size_t index = 0; index < std::size(kGpmMetrics); ++index) {
    const GpmMetric& metric = query.metrics[index];
    if (metric.result != nvml::kSuccess || !std::isfinite(metric.value)) continue;
    values.push_back({kGpmMetrics[index].second, std::round(metric.value * 10) / 10});
  }
}

}  // namespace planetrace
