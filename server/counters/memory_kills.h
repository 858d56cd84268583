#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "server/counters/cgroups.h"

namespace planetrace {

// Tells a kill for lack of memory from other kills. The kernel counts it in the victim's cgroup
// just before it sends SIGKILL, but does not say there who the victim is. So a kill is put down to
// memory only if the count has just risen, and each rise explains one kill. Any thread may call any
// method.
class MemoryKills {
 public:
  // `root` holds the `proc` and `sys` to read.
  explicit MemoryKills(std::filesystem::path root) : root_(std::move(root)) {}

  // Empty if the process's cgroup has no such count, or cannot be found.
  std::optional<Cgroup> CgroupOf(pid_t pid) const;
  // Call it about once a second while a process of the cgroup is followed.
  void Watch(const Cgroup& cgroup, int64_t now_ns);
  // For a process that has just been killed.
  bool Claim(const Cgroup& cgroup, int64_t now_ns);

 private:
  struct Count {
    uint64_t kills = 0;
    int64_t read_ns = 0;
    uint64_t unclaimed = 0;
    int64_t rose_ns = 0;  // When the unclaimed ones were noticed.
  };

  // Null if the cgroup is gone. A reading younger than `max_age_ns` is not repeated.
  Count* Update(const Cgroup& cgroup, int64_t now_ns, int64_t max_age_ns)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::filesystem::path root_;
  absl::Mutex mutex_;
  std::map<Cgroup, Count> counts_ ABSL_GUARDED_BY(mutex_);
  int64_t pruned_ns_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace planetrace
