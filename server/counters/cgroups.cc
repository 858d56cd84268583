#include "server/counters/cgroups.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "server/counters/kernel_files.h"

namespace planetrace {
namespace {

// A process seldom moves to another cgroup.
constexpr uint64_t kRoundsPerCgroupRead = 10;

}  // namespace

std::optional<uint64_t> Cgroup::ReadThrottledNs() const {
  const KernelFile file(Folder() / "cpu.stat");
  if (const auto microseconds = file.NumberAfter("throttled_usec")) return *microseconds * 1000;
  return file.NumberAfter("throttled_time");  // Version 1.
}

std::optional<uint64_t> Cgroup::ReadOutOfMemoryKills() const {
  const bool is_version_1 = hierarchy.filename() == "memory";
  return KernelFile(Folder() / (is_version_1 ? "memory.oom_control" : "memory.events"))
      .NumberAfter("oom_kill");
}

CgroupFinder::CgroupFinder(std::filesystem::path root)
    : root_(std::move(root)), has_foreign_pids_(HasForeignPids(root_)) {}

void CgroupFinder::Update(const std::vector<SampledProcess>& processes) {
  const bool rereads = rounds_++ % kRoundsPerCgroupRead == 0;
  std::map<uint32_t, std::string> listings;
  for (const SampledProcess& process : processes) {
    if (process.pid == 0 || has_foreign_pids_ || listings.contains(process.id)) continue;
    std::string& listing = listings[process.id];
    const auto known = listings_.find(process.id);
    if (rereads || known == listings_.end()) {
      listing = KernelText(root_ / "proc" / absl::StrCat(process.pid) / "cgroup");
    }
    // One that has just died keeps its cgroup, which may tell why.
    if (listing.empty() && known != listings_.end()) listing = known->second;
  }
  if (listings == listings_) return;
  listings_ = std::move(listings);

  cpu_cgroups_.clear();
  memory_cgroups_.clear();
  for (const auto& [id, listing] : listings_) {
    for (const absl::string_view line : absl::StrSplit(listing, '\n')) {
      const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
      // One outside the daemon's cgroup namespace is not under its mount either.
      if (parts.size() != 3 || absl::StrContains(parts[2], "/..")) continue;
      const auto cgroup_for = [&](const char* controller) -> std::optional<Cgroup> {
        if (parts[1].empty()) return Cgroup{root_ / "sys/fs/cgroup", parts[2]};
        if (!absl::StrContains("," + parts[1] + ",", absl::StrCat(",", controller, ","))) return {};
        return Cgroup{root_ / "sys/fs/cgroup" / controller, parts[2]};
      };
      if (const auto memory = cgroup_for("memory")) memory_cgroups_[*memory].push_back(id);
      for (std::optional<Cgroup> cpu = cgroup_for("cpu"); cpu; cpu = cpu->Parent()) {
        cpu_cgroups_[*cpu].push_back(id);
        if (!cpu->path.has_relative_path()) break;
      }
    }
  }
}

}  // namespace planetrace
