#pragma once

#include <filesystem>
#include <optional>

namespace planetrace {

// How many threads this process can keep busy: the cores that it may run on, or fewer if its cgroup
// has a quota, as a container with a CPU limit does. It is at least 1.
int UsableCores();

// The least CPU quota of this process's cgroup and of those above it, in cores. `root` is where
// /proc and /sys are.
std::optional<double> CpuQuota(const std::filesystem::path& root = "/");

}  // namespace planetrace
