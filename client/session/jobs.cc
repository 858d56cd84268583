#include "client/session/jobs.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/session/session.h"
#include "proto/base/command_line.h"
#include "proto/base/contract.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

using ProcessIdentity = std::pair<std::string, int32_t>;  // Its host and pid.

struct JobRanks {
  int32_t world_size = 0;
  std::map<int32_t, std::set<ProcessIdentity>> ranks;
};

// An imported host may be named after its file, so its name tells nothing.
ProcessIdentity IdentityOf(const v1::Host& host, const v1::Process& process) {
  return {host.clock().method() == kRecordedClock ? "" : host.name(), process.pid()};
}

// One of the hosts may have got a suffix from MakeHostNamesUnique.
bool IsSameProcess(const ProcessIdentity& a, const ProcessIdentity& b) {
  const auto is_renamed = [](const std::string& name, const std::string& original) {
    static const LazyRE2 kSuffix = {R"((-\d+)*)"};
    return absl::StartsWith(name, original) &&
           RE2::FullMatch(name.substr(original.size()), *kSuffix);
  };
  return a.second == b.second && (is_renamed(a.first, b.first) || is_renamed(b.first, a.first));
}

// With `only`, other ranks count for nothing but the world size.
std::map<std::string, JobRanks> RanksByJob(const v1::Manifest& manifest,
                                           const std::set<int32_t>* only = nullptr) {
  std::map<std::string, JobRanks> jobs;
  for (const v1::Host& host : manifest.hosts()) {
    for (const v1::Process& process : host.processes()) {
      if (!IsRank(process)) continue;
      JobRanks& job = jobs[process.job()];
      job.world_size = std::max(job.world_size, process.world_size());
      if (only != nullptr && !only->contains(process.rank())) continue;
      job.ranks[process.rank()].insert(IdentityOf(host, process));
    }
  }
  return jobs;
}

bool CanBeOneJob(const JobRanks& known, const JobRanks& added) {
  if (known.world_size > 0 && added.world_size > 0 && known.world_size != added.world_size) {
    return false;
  }
  bool shares_rank = false;
  for (const auto& [rank, processes] : added.ranks) {
    const auto found = known.ranks.find(rank);
    if (found == known.ranks.end()) continue;
    shares_rank = true;
    // One process in common settles it: other ranks may have been restarted.
    if (std::find_first_of(processes.begin(), processes.end(), found->second.begin(),
                           found->second.end(), IsSameProcess) != processes.end()) {
      return true;
    }
  }
  return !shares_rank;
}

// Such as "ranks 2, 4-7 of 8", or nothing. Its cost does not depend on the size that a job claims.
std::string DescribeAbsent(std::set<int32_t> present, int32_t world_size) {
  constexpr size_t kMaxRanges = 16;
  present.erase(present.lower_bound(world_size), present.end());
  const int64_t absent = world_size - static_cast<int64_t>(present.size());
  if (absent <= 0) return "";
  present.insert(world_size);
  std::vector<std::string> ranges;
  int64_t listed = 0;
  int64_t first = 0;
  for (const int64_t next : present) {
    if (next > first && ranges.size() < kMaxRanges) {
      ranges.push_back(next == first + 1 ? absl::StrCat(first)
                                         : absl::StrCat(first, "-", next - 1));
      listed += next - first;
    }
    first = next + 1;
  }
  return absl::StrCat(absent == 1 ? "rank " : "ranks ", absl::StrJoin(ranges, ", "),
                      listed < absent ? absl::StrCat(" and ", absent - listed, " more") : "",
                      " of ", world_size);
}

void RenameJobs(const std::map<std::string, std::string>& new_names, v1::Manifest& manifest) {
  for (v1::Host& host : *manifest.mutable_hosts()) {
    for (v1::Process& process : *host.mutable_processes()) {
      const auto renamed = new_names.find(process.job());
      if (renamed != new_names.end()) process.set_job(renamed->second);
    }
  }
}

void PartWorlds(v1::Manifest& manifest) {
  const std::map<std::string, JobRanks> jobs = RanksByJob(manifest);
  for (v1::Host& host : *manifest.mutable_hosts()) {
    for (v1::Process& process : *host.mutable_processes()) {
      const auto job = jobs.find(process.job());
      if (job == jobs.end() || process.job().empty() || process.world_size() == 0 ||
          process.world_size() == job->second.world_size) {
        continue;
      }
      process.set_job(absl::StrCat(process.job(), "/world-of-", process.world_size()));
    }
  }
}

}  // namespace

bool IsRank(const v1::Process& process) {
  return process.rank() >= 0 && process.role() != kWorkerRole && process.role() != kLauncherRole;
}

std::vector<std::string> MissingRankWarnings(const v1::Manifest& manifest) {
  const std::map<std::string, JobRanks> jobs = RanksByJob(manifest);
  std::vector<std::string> warnings;
  for (const auto& [name, job] : jobs) {
    std::set<int32_t> present;
    for (const auto& [other_name, other] : jobs) {
      // An older daemon names no jobs, so its ranks may be any job's.
      if (other_name != name && !other_name.empty() && !name.empty()) continue;
      for (const auto& entry : other.ranks) present.insert(entry.first);
    }
    const std::string absent = DescribeAbsent(std::move(present), job.world_size);
    if (absent.empty()) continue;
    warnings.push_back(absl::StrCat(
        "nobody captured ", absent, jobs.size() > 1 && !name.empty() ? " in the job " + name : "",
        ": capture all of the job's hosts, start every rank with `planetrace run`, or choose "
        "ranks with --rank"));
  }
  return warnings;
}

bool TakeMissingRankWarnings(v1::Manifest& manifest) {
  if (manifest.warnings().empty()) return false;
  auto& warnings = *manifest.mutable_warnings();
  const int before = warnings.size();
  for (const std::string& warning : MissingRankWarnings(manifest)) {
    warnings.erase(std::remove(warnings.begin(), warnings.end(), warning), warnings.end());
  }
  return warnings.size() < before;
}

void AddMissingRankWarnings(v1::Manifest& manifest) {
  for (std::string& warning : MissingRankWarnings(manifest)) {
    manifest.add_warnings(std::move(warning));
  }
}

void ReconcileJobNames(v1::Manifest& manifest) {
  PartWorlds(manifest);
  // The forms that tracer/agent/launchers.cc writes.
  static const LazyRE2 kLocalJob = {R"((.*/)?localhost(:\d*)@[^/]*)"};
  static const LazyRE2 kRemoteJob = {R"((.*/)?[^/@]*(:\d*))"};
  const std::map<std::string, JobRanks> jobs = RanksByJob(manifest);
  // By all that the two parts have in common: the scheduler's job, the port and the world size.
  std::map<std::string, std::vector<std::string>> local_names;
  std::map<std::string, std::vector<std::string>> remote_names;
  for (const auto& [name, job] : jobs) {
    if (std::ssize(job.ranks) >= job.world_size) continue;
    std::string prefix;
    std::string port;
    const bool is_local = RE2::FullMatch(name, *kLocalJob, &prefix, &port);
    if (!is_local && !RE2::FullMatch(name, *kRemoteJob, &prefix, &port)) continue;
    (is_local ? local_names : remote_names)[absl::StrCat(prefix, port, " ", job.world_size)]
        .push_back(name);
  }
  std::map<std::string, std::string> new_names;
  for (const auto& [common, local] : local_names) {
    const std::vector<std::string>& remote = remote_names[common];
    if (local.size() != 1 || remote.size() != 1) continue;
    const auto& own = jobs.at(local[0]).ranks;
    const auto is_own = [&](const auto& rank) { return own.contains(rank.first); };
    if (std::ranges::none_of(jobs.at(remote[0]).ranks, is_own)) new_names[local[0]] = remote[0];
  }
  RenameJobs(new_names, manifest);
}

void LeaveOutUnaskedArguments(v1::Host& host) {
  // An imported host, or an XLA server, which has no version, has a label in place of a command.
  if (host.clock().method() == kRecordedClock || host.version().empty()) return;
  for (v1::Process& process : *host.mutable_processes()) {
    if (process.role().empty()) process.set_command(ProgramAndScriptOfText(process.command()));
  }
}

void KeepJobsApart(const v1::Manifest& known, v1::Manifest& added) {
  const std::map<std::string, JobRanks> added_jobs = RanksByJob(added);
  std::set<int32_t> added_ranks;
  for (const auto& [name, job] : added_jobs) {
    for (const auto& entry : job.ranks) added_ranks.insert(entry.first);
  }
  const std::map<std::string, JobRanks> known_jobs = RanksByJob(known, &added_ranks);
  std::map<std::string, std::string> new_names;
  for (const auto& [name, job] : added_jobs) {
    if (name.empty()) continue;
    const auto fits = [&, &job = job](const std::string& candidate) {
      const auto found = known_jobs.find(candidate);
      return found == known_jobs.end() || CanBeOneJob(found->second, job);
    };
    if (fits(name)) continue;
    std::string& chosen = new_names[name];
    for (int suffix = 2; chosen.empty() || added_jobs.contains(chosen) || !fits(chosen); ++suffix) {
      chosen = absl::StrCat(name, "#", suffix);
    }
  }
  RenameJobs(new_names, added);
}

}  // namespace planetrace
