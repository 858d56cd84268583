#include "client/import/imported_jobs.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/import/imported_host.h"

namespace planetrace {
namespace {

using JobMembers = std::vector<const JobClues*>;
using JobParts = std::vector<JobMembers>;

// Profiles further apart than this were not taken together, even by hosts with poor clocks.
constexpr int64_t kMaxJobClockSkewNs = int64_t{600} * 1'000'000'000;

bool HasOwnRank(const JobClues* process) { return process->rank != kNoRank; }

std::set<int32_t> RanksOf(const JobMembers& members) {
  std::set<int32_t> ranks;
  for (const JobClues* member : members) {
    if (HasOwnRank(member)) ranks.insert(member->rank);
  }
  return ranks;
}

bool RepeatsRank(const JobMembers& members) {
  return std::ssize(RanksOf(members)) < std::count_if(members.begin(), members.end(), HasOwnRank);
}

// The parts are in the order of their first members.
JobParts DivideBy(const JobMembers& members,
                  const std::function<std::string(const JobClues&)>& clue) {
  JobParts parts;
  std::map<std::string, size_t> indexes;
  for (const JobClues* member : members) {
    const auto [entry, is_new] = indexes.try_emplace(clue(*member), parts.size());
    if (is_new) parts.emplace_back();
    parts[entry->second].push_back(member);
  }
  return parts;
}

// Divides members, which are sorted by start, wherever nothing was recorded for over `gap_ns`.
JobParts DivideByTime(const JobMembers& members, int64_t gap_ns) {
  JobParts parts;
  int64_t stop_ns = 0;
  for (const JobClues* member : members) {
    if (parts.empty() || member->start_ns - gap_ns > stop_ns) {
      parts.emplace_back();
      stop_ns = member->stop_ns;
    }
    parts.back().push_back(member);
    stop_ns = std::max(stop_ns, member->stop_ns);
  }
  return parts;
}

std::string FolderPrefix(const JobClues& process, ptrdiff_t depth) {
  std::filesystem::path prefix;
  for (const std::filesystem::path& part : process.path.parent_path()) {
    if (depth-- > 0) prefix /= part;
  }
  return prefix;
}

std::string WithoutDigits(std::string text) {
  std::erase_if(text, absl::ascii_isdigit);
  return text;
}

// Every way to divide the members, the most telling first.
std::vector<JobParts> DivisionsOf(const JobMembers& members) {
  std::vector<JobParts> divisions = {DivideByTime(members, kMaxJobClockSkewNs)};
  const auto add = [&](const std::function<std::string(const JobClues&)>& clue) {
    divisions.push_back(DivideBy(members, clue));
  };
  ptrdiff_t deepest = 0;
  for (const JobClues* member : members) {
    deepest = std::max(deepest, std::distance(member->path.begin(), member->path.end()));
  }
  for (ptrdiff_t depth = 1; depth < deepest; ++depth) {
    add([&](const JobClues& process) { return FolderPrefix(process, depth); });
  }
  divisions.push_back(DivideByTime(members, 0));
  add([](const JobClues& process) { return process.process_groups; });
  add([](const JobClues& process) { return process.steps; });
  add([](const JobClues& process) { return WithoutDigits(process.path); });
  add([](const JobClues& process) { return process.path.filename().string(); });
  add([](const JobClues& process) { return process.machine; });
  return divisions;
}

// Two parts that have no rank in common could be one job, so they prove nothing.
bool ProvesSeveralJobs(const JobParts& parts) {
  if (parts.size() < 2) return false;
  const std::set<int32_t> largest =
      RanksOf(*std::max_element(parts.begin(), parts.end(),
                                [](const auto& a, const auto& b) { return a.size() < b.size(); }));
  return std::all_of(parts.begin(), parts.end(), [&](const JobMembers& part) {
    return std::any_of(part.begin(), part.end(),
                       [&](const JobClues* member) { return largest.contains(member->rank); });
  });
}

// With no rank twice, only a long time between profiles speaks for several jobs. It does not where
// the ranks make up a whole world or were filed together, since a host's clock may simply be wrong.
JobParts DivideDistinctRanks(const JobMembers& members) {
  const JobClues& first = *members[0];
  const auto all_share = [&](const std::function<std::string(const JobClues&)>& clue) {
    return DivideBy(members, clue).size() == 1;
  };
  if (!IsCalendarTime(first.start_ns)) return {members};
  if (std::any_of(members.begin(), members.end(), HasOwnRank)) {
    const bool is_one =
        std::ssize(RanksOf(members)) == first.world_size || all_share([](const JobClues& process) {
          return WithoutDigits(process.path.parent_path().filename());
        });
    return is_one ? JobParts{members} : DivideByTime(members, kMaxJobClockSkewNs);
  }
  // The hosts of one run in an XProf logdir.
  if (first.path.parent_path().parent_path().filename() == "profile" &&
      all_share([](const JobClues& process) { return process.path.parent_path().string(); })) {
    return {members};
  }
  const bool share_clock = !first.machine.empty() && all_share(&JobClues::machine);
  return DivideByTime(members, share_clock ? 0 : kMaxJobClockSkewNs);
}

void DivideIntoJobs(const JobMembers& members, JobParts& jobs) {
  JobParts parts;
  if (!RepeatsRank(members)) {
    parts = DivideDistinctRanks(members);
    jobs.insert(jobs.end(), parts.begin(), parts.end());
    return;
  }
  for (JobParts& division : DivisionsOf(members)) {
    if (!ProvesSeveralJobs(division)) continue;
    parts = std::move(division);
    break;
  }
  if (parts.empty()) {
    // Nothing tells them apart, so the earliest profile of each rank goes to the first job.
    std::map<int32_t, int> seen;
    parts = DivideBy(members, [&](const JobClues& process) {
      return absl::StrCat(HasOwnRank(&process) ? seen[process.rank]++ : 0);
    });
  }
  for (const JobMembers& part : parts) DivideIntoJobs(part, jobs);
}

// A cut trace can lack its world size, or its rank too. It joins a job that ran at the same time
// and has room for it.
bool Adopt(const JobClues* process, JobParts& jobs) {
  for (JobMembers& job : jobs) {
    const bool has_room = std::ssize(job) < job[0]->world_size &&
                          process->rank < job[0]->world_size &&
                          !RanksOf(job).contains(process->rank);
    const bool ran_together = std::any_of(job.begin(), job.end(), [&](const JobClues* member) {
      return member->start_ns <= process->stop_ns && process->start_ns <= member->stop_ns;
    });
    if (!has_room || !ran_together || job[0]->job_name != process->job_name) continue;
    job.push_back(process);
    return true;
  }
  return false;
}

std::string BaseNameOfJob(const JobClues& process) {
  std::string name = process.job_name.empty() ? "imported" : process.job_name;
  if (process.world_size == 0) return name;
  return absl::StrCat(name, "-", process.world_size, process.world_size == 1 ? "-rank" : "-ranks");
}

}  // namespace

std::vector<std::string> NameJobs(std::span<const JobClues> processes) {
  JobMembers sized;
  JobMembers unsized;
  for (const JobClues& process : processes) {
    if (!process.is_worker) (process.world_size > 0 ? sized : unsized).push_back(&process);
  }
  JobParts jobs;
  const auto divide = [&](JobMembers& members) {
    std::stable_sort(members.begin(), members.end(), [](const JobClues* a, const JobClues* b) {
      return std::tie(a->start_ns, a->path) < std::tie(b->start_ns, b->path);
    });
    for (const JobMembers& alike : DivideBy(members, BaseNameOfJob)) DivideIntoJobs(alike, jobs);
  };
  divide(sized);
  std::erase_if(unsized, [&](const JobClues* process) { return Adopt(process, jobs); });
  divide(unsized);

  std::vector<std::string> names(processes.size());
  std::map<std::string, int> uses;
  std::map<std::pair<std::filesystem::path, int32_t>, std::string> job_of_rank;
  for (const JobMembers& job : jobs) {
    std::string name = BaseNameOfJob(*job[0]);
    if (const int use = ++uses[name]; use > 1) absl::StrAppend(&name, "-", use);
    for (const JobClues* member : job) {
      job_of_rank[{member->path, member->rank}] = names[member - processes.data()] = name;
      job_of_rank.try_emplace({member->path, kNoRank}, name);
    }
  }
  for (size_t i = 0; i < processes.size(); ++i) {
    if (processes[i].is_worker) names[i] = job_of_rank[{processes[i].path, processes[i].rank}];
  }
  return names;
}

}  // namespace planetrace
