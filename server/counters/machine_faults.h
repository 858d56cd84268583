// Faults from the folders `proc`, `sys` and `dev` under `root`.
#pragma once

#include <filesystem>
#include <memory>

#include "server/counters/collector.h"

namespace planetrace {

// Pressure and kills for memory, of the host and of the processes' cgroups; CPU throttling; and the
// Xid errors in the kernel's log, which still has them when NVML hangs.
std::unique_ptr<Collector> NewKernelFaultCollector(std::filesystem::path root);

// The error counters and the state of each InfiniBand port.
std::unique_ptr<Collector> NewInfinibandFaultCollector(std::filesystem::path root);

}  // namespace planetrace
