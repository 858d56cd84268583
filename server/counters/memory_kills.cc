#include "server/counters/memory_kills.h"

namespace planetrace {
namespace {

constexpr int64_t kKillCountPeriodNs = 400'000'000;
// A rise since an older reading than this may be long past.
constexpr int64_t kStaleKillCountNs = 3'000'000'000;
// How long a victim may take to close its socket once its kill has been noticed.
constexpr int64_t kClaimKillWithinNs = 1'000'000'000;

}  // namespace

std::optional<Cgroup> MemoryKills::CgroupOf(pid_t pid) const {
  CgroupFinder finder(root_);
  finder.Update({{.pid = pid}});
  for (const auto& [cgroup, members] : finder.memory_cgroups()) {
    // In version 2, a cgroup whose parent gives it no memory controller is counted further up.
    for (Cgroup counted = cgroup;; counted = counted.Parent()) {
      if (counted.ReadOutOfMemoryKills()) return counted;
      if (!counted.path.has_relative_path()) break;
    }
  }
  return std::nullopt;
}

MemoryKills::Count* MemoryKills::Update(const Cgroup& cgroup, int64_t now_ns, int64_t max_age_ns) {
  const auto known = counts_.find(cgroup);
  if (known != counts_.end() && max_age_ns > 0 && now_ns - known->second.read_ns < max_age_ns) {
    return &known->second;
  }
  const std::optional<uint64_t> kills = cgroup.ReadOutOfMemoryKills();
  if (!kills) return nullptr;
  const bool is_fresh =
      known != counts_.end() && now_ns - known->second.read_ns < kStaleKillCountNs;
  Count& count = counts_[cgroup];
  if (now_ns - count.rose_ns > kClaimKillWithinNs) count.unclaimed = 0;
  if (is_fresh && *kills > count.kills) {
    count.unclaimed += *kills - count.kills;
    count.rose_ns = now_ns;
  }
  count.kills = *kills;
  count.read_ns = now_ns;
  return &count;
}

void MemoryKills::Watch(const Cgroup& cgroup, int64_t now_ns) {
  const absl::MutexLock lock(&mutex_);
  Update(cgroup, now_ns, kKillCountPeriodNs);
  Update(cgroup.Parent(), now_ns, kKillCountPeriodNs);
  if (now_ns - pruned_ns_ < kStaleKillCountNs) return;
  pruned_ns_ = now_ns;
  std::erase_if(counts_, [now_ns](const auto& entry) {
    return now_ns - entry.second.read_ns > kStaleKillCountNs;
  });
}

bool MemoryKills::Claim(const Cgroup& cgroup, int64_t now_ns) {
  const absl::MutexLock lock(&mutex_);
  Count* count = Update(cgroup, now_ns, /*max_age_ns=*/0);
  // A container's cgroup is removed as soon as it is empty. Its parent has counted the kill too.
  if (count == nullptr) count = Update(cgroup.Parent(), now_ns, /*max_age_ns=*/0);
  if (count == nullptr || count->unclaimed == 0) return false;
  --count->unclaimed;
  return true;
}

}  // namespace planetrace
