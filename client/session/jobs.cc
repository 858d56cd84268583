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

using ProcessIdentity = std::pair<int32_t, std::string>;  // Its pid and host.

// An imported host may be named after its file, so its name tells nothing.
ProcessIdentity IdentityOf(const v1::Host& host, const v1::Process& process) {
  return {process.pid(), host.clock().method() == kRecordedClock ? "" : host.name()};
}

// One of the hosts may have got a suffix from MakeHostNamesUnique.
bool HasProcess(const std::set<ProcessIdentity>& known, const ProcessIdentity& process) {
  static const LazyRE2 kSuffix = {R"(-\d+$)"};
  static const LazyRE2 kSuffixes = {R"((-\d+)+)"};
  const auto& [pid, host] = process;
  const std::string stem = host + "-";
  for (auto at = known.lower_bound({pid, stem});
       at != known.end() && at->first == pid && absl::StartsWith(at->second, stem); ++at) {
    if (RE2::FullMatch(at->second.substr(host.size()), *kSuffixes)) return true;
  }
  std::string original = host;
  while (!known.contains({pid, original})) {
    if (!RE2::Replace(&original, *kSuffix, "")) return false;
  }
  return true;
}

void AddRanksOf(const v1::Host& host, std::map<std::string, JobRanks>& jobs) {
  for (const v1::Process& process : host.processes()) {
    if (!IsRank(process)) continue;
    JobRanks& job = jobs[process.job()];
    job.world_size = std::max(job.world_size, process.world_size());
    job.ranks[process.rank()].insert(IdentityOf(host, process));
  }
}

std::map<std::string, JobRanks> RanksByJob(const v1::Manifest& manifest) {
  std::map<std::string, JobRanks> jobs;
  for (const v1::Host& host : manifest.hosts()) AddRanksOf(host, jobs);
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
    const auto is_known = [&](const ProcessIdentity& one) {
      return HasProcess(found->second, one);
    };
    if (std::ranges::any_of(processes, is_known)) return true;
  }
  return !shares_rank;
}

// Such as "ranks 2, 4-7 of 8", or nothing. `present` are all below the world size.
// The cost does not depend on the size that a job claims.
std::string DescribeAbsent(std::set<int32_t> present, int32_t world_size) {
  constexpr size_t kMaxRanges = 16;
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
  std::map<std::string, int32_t> largest;
  for (const v1::Host& host : manifest.hosts()) {
    for (const v1::Process& process : host.processes()) {
      if (!IsRank(process)) continue;
      int32_t& world_size = largest[process.job()];
      world_size = std::max(world_size, process.world_size());
    }
  }
  for (v1::Host& host : *manifest.mutable_hosts()) {
    for (v1::Process& process : *host.mutable_processes()) {
      const auto job = largest.find(process.job());
      if (job == largest.end() || process.job().empty() || process.world_size() == 0 ||
          process.world_size() == job->second) {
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

bool PrecedesByRank(const v1::Process* a, const v1::Process* b) {
  if (a->job() != b->job()) return a->job() < b->job();
  return std::pair(a->rank(), !IsRank(*a)) < std::pair(b->rank(), !IsRank(*b));
}

std::vector<std::string> MissingRankWarnings(const v1::Manifest& manifest) {
  const std::map<std::string, JobRanks> jobs = RanksByJob(manifest);
  std::vector<std::string> warnings;
  for (const auto& [name, job] : jobs) {
    std::set<int32_t> present;
    const auto take_in = [&, world_size = job.world_size](const JobRanks& other) {
      const auto end = other.ranks.lower_bound(world_size);
      for (auto at = other.ranks.begin(); at != end; ++at) present.insert(present.end(), at->first);
    };
    take_in(job);
    // An older daemon names no jobs, so its ranks may be any job's.
    if (jobs.contains("")) take_in(jobs.at(""));
    if (name.empty()) {
      for (const auto& other : jobs) take_in(other.second);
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
  const std::vector<std::string> listed = MissingRankWarnings(manifest);
  const std::set<std::string> of_ranks(listed.begin(), listed.end());
  const auto is_of_ranks = [&](const std::string& warning) { return of_ranks.contains(warning); };
  warnings.erase(std::remove_if(warnings.begin(), warnings.end(), is_of_ranks), warnings.end());
  return warnings.size() < before;
}

void AddMissingRankWarnings(v1::Manifest& manifest) {
  for (std::string& warning : MissingRankWarnings(manifest)) {
    manifest.add_warnings(std::move(warning));
  }
}

void ReconcileJobNames(v1::Manifest& manifest) {
  PartWorlds(manifest);
  // The forms that tracer/launchers/launchers.cc writes.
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

void KnownJobs::Add(const v1::Host& host) { AddRanksOf(host, jobs_); }

void KnownJobs::KeepApart(v1::Manifest& added) const {
  const std::map<std::string, JobRanks> added_jobs = RanksByJob(added);
  std::map<std::string, std::string> new_names;
  for (const auto& [name, job] : added_jobs) {
    if (name.empty()) continue;
    const auto fits = [&, &job = job](const std::string& candidate) {
      const auto found = jobs_.find(candidate);
      return found == jobs_.end() || CanBeOneJob(found->second, job);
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
