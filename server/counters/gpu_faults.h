// The faults that NVML tells of, but for throttling, which is read with the counters.
#pragma once

#include <memory>
#include <vector>

#include "server/counters/nvml.h"

namespace planetrace {

// The Xid errors of all cards, from the moment that it is made. Asking for them is cheap.
class XidListener {
 public:
  explicit XidListener(const nvml::Library& nvml);
  XidListener(const XidListener&) = delete;
  XidListener& operator=(const XidListener&) = delete;
  ~XidListener();

  // Adds those since the last call. It does not wait.
  void Read(std::vector<FaultReading>& faults) const;

 private:
  const nvml::Library& nvml_;
  void* event_set_ = nullptr;
};

// Each card's ECC errors, and the errors and state of its NVLinks. Null if there is no NVML.
std::unique_ptr<Collector> NewGpuErrorCollector();

}  // namespace planetrace
