#include "proto/base/cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "proto/base/file.h"

namespace planetrace {
namespace {

std::string CgroupText(const std::filesystem::path& path) {
  constexpr size_t kMaxBytes = 1 << 16;
  return ReadFile(path, kMaxBytes).value_or("");
}

// Without a quota, version 2 says "max 100000" and version 1 says -1.
std::optional<double> QuotaOfCgroup(const std::filesystem::path& folder, bool is_version_2) {
  const std::string text = is_version_2 ? CgroupText(folder / "cpu.max")
                                        : CgroupText(folder / "cpu.cfs_quota_us") + " " +
                                              CgroupText(folder / "cpu.cfs_period_us");
  const std::pair<absl::string_view, absl::string_view> words = absl::StrSplit(text, ' ');
  int64_t quota_us = 0;
  int64_t period_us = 0;
  if (!absl::SimpleAtoi(words.first, &quota_us) || !absl::SimpleAtoi(words.second, &period_us) ||
      quota_us <= 0 || period_us <= 0) {
    return std::nullopt;
  }
  return static_cast<double>(quota_us) / static_cast<double>(period_us);
}

int AllowedCores() {
#ifdef __linux__
  // It fails on a machine with more cores than the set holds.
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

std::optional<double> CpuQuota(const std::filesystem::path& root) {
  std::optional<double> least;
  const std::string lines = CgroupText(root / "proc/self/cgroup");
  // A line is "0::/path" in version 2, and like "4:cpu,cpuacct:/path" in version 1.
  for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool is_version_2 = fields[1].empty();
    if (!is_version_2 && !absl::c_linear_search(absl::StrSplit(fields[1], ','), "cpu")) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (is_version_2 ? "" : "cpu");
    // A container may have its own cgroup mounted at the top, whatever the path says.
    for (auto group = std::filesystem::path(fields[2]).relative_path();;
         group = group.parent_path()) {
      const std::optional<double> quota = QuotaOfCgroup(mount / group, is_version_2);
      if (quota && (!least || *quota < *least)) least = quota;
      if (group.empty()) break;
    }
  }
  return least;
}

int UsableCores() {
  const double allowed = std::max(AllowedCores(), 1);
  return static_cast<int>(std::min(allowed, std::ceil(CpuQuota().value_or(allowed))));
}

}  // namespace planetrace
