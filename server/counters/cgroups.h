#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "server/counters/collector.h"

namespace planetrace {

struct Cgroup {
  std::filesystem::path Folder() const { return hierarchy / path.relative_path(); }
  std::string Name() const { return "cgroup " + path.string(); }
  Cgroup Parent() const { return {hierarchy, path.parent_path()}; }  // The top is its own.
  // How long its CPU limit has held it back, summed over cores.
  std::optional<uint64_t> ReadThrottledNs() const;
  std::optional<uint64_t> ReadOutOfMemoryKills() const;

  bool operator<(const Cgroup& other) const {
    return std::tie(hierarchy.native(), path.native()) <
           std::tie(other.hierarchy.native(), other.path.native());
  }

  std::filesystem::path hierarchy;  // Where it is mounted.
  std::filesystem::path path;
};

// The ids of the sampled processes in each cgroup.
using CgroupMembers = std::map<Cgroup, std::vector<uint32_t>>;

// Which cgroups the sampled processes are in, of version 1, version 2 or a mixture.
class CgroupFinder {
 public:
  explicit CgroupFinder(std::filesystem::path root);

  // For each round of sampling. A process may be listed twice.
  void Update(const std::vector<SampledProcess>& processes);
  // With those further up, where the limit often is: on a pod, or a Slurm job.
  const CgroupMembers& cpu_cgroups() const { return cpu_cgroups_; }
  const CgroupMembers& memory_cgroups() const { return memory_cgroups_; }

 private:
  const std::filesystem::path root_;
  const bool has_foreign_pids_;
  uint64_t rounds_ = 0;
  std::map<uint32_t, std::string> listings_;  // Each process's file `cgroup`, by its id.
  CgroupMembers cpu_cgroups_;
  CgroupMembers memory_cgroups_;
};

}  // namespace planetrace
