#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "server/counters/nvml.h"

namespace planetrace {

// How busy the SMs, tensor cores and memory of one card are, from NVML's GPU Performance Monitoring
// (GPM), which Hopper and later cards have.
//
// GPM does not take the hardware counters that Nsight and CUPTI need for themselves, as DCGM's
// profiling of older cards does. This only reads, and never changes a card's settings.
class GpuActivity {
 public:
  // `instance` is that of MIG, or else the card again.
  GpuActivity(const nvml::Library& nvml, nvml::Device card, nvml::Device instance);
  GpuActivity(const GpuActivity&) = delete;
  GpuActivity& operator=(const GpuActivity&) = delete;
  ~GpuActivity();

  // Adds the means since the last call that took a sample, if there was one.
  void Read(std::vector<Reading>& values);

 private:
  const nvml::Library& nvml_;
  const nvml::Device card_;
  std::optional<unsigned> instance_id_;
  void* earlier_ = nullptr;  // Both samples are null if the card has no GPM.
  void* later_ = nullptr;
  std::optional<std::chrono::steady_clock::time_point> sampled_at_;
};

}  // namespace planetrace
