// Counters from NVML, which is loaded at run time and held only while it is in use.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/counters/collector.h"

namespace planetrace {

// Each card's counters, throttling and Xid errors, and whether it has fallen off the bus. Null if
// there is no NVML, or no driver.
std::unique_ptr<Collector> NewGpuCollector();

// The cards and the driver, in words. NOT_FOUND means that this host has neither.
absl::StatusOr<std::string> DescribeNvml(absl::Duration patience);

}  // namespace planetrace
