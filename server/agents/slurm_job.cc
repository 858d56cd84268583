#include "server/agents/slurm_job.h"

#include <re2/re2.h>

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/file.h"
#include "server/counters/kernel_files.h"
#include "tracer/abi/process_stat.h"

namespace planetrace {
namespace {

constexpr size_t kMostSlurmAncestors = 64;
constexpr size_t kMaxEnvironmentBytes = 4 << 20;

struct Ancestor {
  std::filesystem::path folder;
  bool is_slurmstepd = false;
};

// The process itself comes first.
std::vector<Ancestor> AncestryOf(const std::filesystem::path& proc, pid_t pid) {
  std::vector<Ancestor> ancestry;
  while (pid > 0 && ancestry.size() < kMostSlurmAncestors) {
    const std::filesystem::path folder = proc / absl::StrCat(pid);
    const std::string text = KernelText(folder / "stat");
    const std::optional<abi::ProcessStat> stat = abi::ParseProcessStat(text);
    if (!stat) break;
    ancestry.push_back({folder, stat->name.starts_with("slurmstepd")});
    pid = stat->parent_pid;
  }
  return ancestry;
}

std::string FirstGroupIn(absl::string_view text, const RE2& pattern) {
  std::string group;
  RE2::PartialMatch({text.data(), text.size()}, pattern, &group);
  return group;
}

}  // namespace

std::string SlurmJobAround(const std::filesystem::path& proc, pid_t pid) {
  // Version 1 has /slurm/uid_1000/job_4242/step_0, and 2 has .../slurmstepd.scope/job_4242/step_0.
  static const LazyRE2 kCgroup = {R"((?m)slurm.*?/job_(\d+)(?:/|$))"};
  static const LazyRE2 kTitle = {R"(slurmstepd[^\[]*\[(\d+)\.)", RE2::Latin1};  // [4242.batch]
  std::string job = FirstGroupIn(KernelText(proc / absl::StrCat(pid) / "cgroup"), *kCgroup);
  if (!job.empty()) return job;
  for (const Ancestor& ancestor : AncestryOf(proc, pid)) {
    if (!ancestor.is_slurmstepd) continue;
    job = FirstGroupIn(KernelText(ancestor.folder / "cmdline"), *kTitle);
    if (!job.empty()) break;
  }
  return job;
}

std::string SlurmJobInEnvironment(const std::filesystem::path& proc, pid_t pid) {
  static const LazyRE2 kVariable = {R"((?:^|\x00)SLURM_JOB_ID=(\d+)\x00)", RE2::Latin1};
  for (const Ancestor& ancestor : AncestryOf(proc, pid)) {
    std::string job = FirstGroupIn(
        ReadFile(ancestor.folder / "environ", kMaxEnvironmentBytes).value_or(""), *kVariable);
    if (!job.empty()) return job;
  }
  return "";
}

std::string SlurmJobInName(absl::string_view job) {
  static const LazyRE2 kName = {R"(^slurm-(\d+)(?:/|$))"};
  return FirstGroupIn(job, *kName);
}

}  // namespace planetrace
