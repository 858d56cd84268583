#include "client/scan/jobs.h"

#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "client/scan/jobs_lives.h"
#include "client/scan/ranks_text.h"
#include "client/session/import_marks.h"

namespace planetrace::report {
namespace {

using Group = std::vector<int>;  // Of Profile::processes.

bool TakesPart(const ProcessProfile& process) {
  return !process.steps.empty() || !process.collectives.empty() || !process.open.empty();
}

bool WasCaptured(const v1::Process& process) {
  return process.events() > 0 || process.samples() > 0 ||
         (process.status() != kSkipped && process.status() != kFailed);
}

// A rank that only a file's name gives says nothing of how many others there are.
int64_t LeastWorldSizeOf(const v1::Process& process) {
  return HasRankFromName(process) ? 0 : int64_t{process.rank()} + 1;
}

// The usual time from the start of one step to that of the next. Ranks of one job all have the
// same.
double PaceOf(const ProcessProfile& process) {
  std::vector<double> periods;
  for (size_t i = 1; i < process.steps.size(); ++i) {
    periods.push_back(ToNs(process.steps[i].start_ps - process.steps[i - 1].start_ps));
  }
  return Median(std::move(periods));
}

// Processes whose stretches overlap, directly or through others, end up in one group.
template <typename StretchOf>
std::vector<Group> GroupByOverlap(const Group& group, StretchOf stretch_of) {
  std::vector<std::pair<std::pair<double, double>, int>> stretches;
  for (const int i : group) stretches.emplace_back(stretch_of(i), i);
  std::sort(stretches.begin(), stretches.end());
  std::vector<Group> parts;
  double end = 0;
  for (const auto& [stretch, i] : stretches) {
    if (parts.empty() || stretch.first > end) parts.emplace_back();
    end = parts.back().empty() ? stretch.second : std::max(end, stretch.second);
    parts.back().push_back(i);
  }
  return parts;
}

template <typename KeyOf>
std::vector<Group> GroupByKey(const Group& group, KeyOf key_of) {
  std::map<decltype(key_of(0)), Group> by_key;
  for (const int i : group) by_key[key_of(i)].push_back(i);
  std::vector<Group> parts;
  parts.reserve(by_key.size());
  for (auto& [key, part] : by_key) parts.push_back(std::move(part));
  return parts;
}

class JobFinder {
 public:
  JobFinder(std::span<const v1::Process* const> records,
            std::span<const v1::Process* const> unselected, Profile& profile)
      : records_(records), unselected_(unselected), processes_(profile.processes) {}

  std::vector<Job> Find() {
    Group all(processes_.size());
    for (int i = 0; i < std::ssize(all); ++i) all[i] = i;
    // Where no job is named, nothing ties a process without a rank to those with one.
    const auto key_of = [&](int i) {
      const std::string& name = record(i).job();
      return std::pair(name, name.empty() && processes_[i].rank == kNoRank);
    };
    for (const Group& group : GroupByKey(all, key_of)) AddJobsOf(group);
    // The lives of one job stay together, and in their order.
    std::vector<std::pair<int, size_t>> order;
    for (size_t i = 0; i < jobs_.size(); ++i) {
      order.emplace_back(IsLaterLife(jobs_[i]) ? order.back().first : jobs_[i].processes[0], i);
    }
    std::ranges::sort(order);
    std::vector<Job> ordered;
    ordered.reserve(order.size());
    for (const auto& [place, i] : order) ordered.push_back(std::move(jobs_[i]));
    return ordered;
  }

 private:
  enum class Clue { kWorldSize, kTime, kPace, kCommand };

  const v1::Process& record(int i) const { return *records_[i]; }

  // The processes that do a rank's work. Loader workers and wrappers inherit its number, and not
  // every session says which is which.
  Group RanksIn(const Group& group) const {
    Group claimants;
    for (const int i : group) {
      const std::string& role = processes_[i].role;
      if (processes_[i].rank != kNoRank && (role.empty() || role == kRankRole)) {
        claimants.push_back(i);
      }
    }
    Group ranks;
    for (const Group& same : GroupByKey(claimants, [&](int i) { return processes_[i].rank; })) {
      const size_t before = ranks.size();
      std::copy_if(same.begin(), same.end(), std::back_inserter(ranks),
                   [&](int i) { return TakesPart(processes_[i]); });
      // A rank is started before its workers.
      const auto age = [&](int i) {
        return std::pair(processes_[i].events == 0, processes_[i].pid);
      };
      const bool takes_part = ranks.size() > before;
      for (const Group& local : GroupByKey(same, [&](int i) { return processes_[i].host; })) {
        if (!takes_part) ranks.push_back(*std::ranges::min_element(local, {}, age));
      }
      // In another life of the job, the rank may not have got as far as its first step.
      for (const int i : same) {
        const auto is_apart = [&](int other) { return AreApart(processes_[i], processes_[other]); };
        if (processes_[i].role == kRankRole &&
            std::all_of(ranks.begin() + static_cast<ptrdiff_t>(before), ranks.end(), is_apart)) {
          ranks.push_back(i);
        }
      }
    }
    return ranks;
  }

  bool RepeatsARank(const Group& ranks) const {
    return GroupByKey(ranks, [&](int i) { return processes_[i].rank; }).size() < ranks.size();
  }

  std::vector<Group> Split(const Group& ranks, Clue clue) const {
    if (clue == Clue::kWorldSize) {
      std::vector<Group> parts = GroupByKey(ranks, [&](int i) { return record(i).world_size(); });
      const bool some_do_not_say = record(parts[0][0]).world_size() <= 0;
      const bool sizes_differ = parts.size() > (some_do_not_say ? 2 : 1);
      const bool is_named = !record(ranks[0]).job().empty();
      return RepeatsARank(ranks) || (sizes_differ && !is_named) ? parts : std::vector<Group>{ranks};
    }
    if (!RepeatsARank(ranks)) return {ranks};
    if (clue == Clue::kTime) {
      return GroupByOverlap(ranks, [&](int i) {
        return std::pair(ToNs(processes_[i].seen.start_ps), ToNs(processes_[i].seen.end_ps));
      });
    }
    constexpr double kPaceTolerance = 1.03;
    const auto paces = [&](int i) {
      const double pace = PaceOf(processes_[i]);
      return std::pair(pace, kPaceTolerance * pace);
    };
    std::vector<Group> parts = clue == Clue::kPace
                                   ? GroupByOverlap(ranks, paces)
                                   : GroupByKey(ranks, [&](int i) { return record(i).command(); });
    // These two can also differ within a job, so they count only if they leave no rank alone.
    const bool leaves_one_alone =
        std::any_of(parts.begin(), parts.end(), [](const Group& part) { return part.size() < 2; });
    return leaves_one_alone ? std::vector<Group>{ranks} : parts;
  }

  // Of the processes that have been the helper's rank on its host, the one that lived when it did.
  int OwnerOf(const ProcessProfile& helper, const Group& ranks) const {
    return *std::ranges::max_element(ranks, {}, [&](int i) {
      return helper.seen.OverlapPs(processes_[i].seen.start_ps, processes_[i].seen.end_ps);
    });
  }

  void AddJobsOf(const Group& group) {
    std::vector<Group> parts = {RanksIn(group)};
    if (parts[0].empty()) return AddJobWithoutRanks(group);
    if (!record(group[0]).job().empty()) parts = SplitIntoLives(processes_, parts[0]);
    const bool was_restarted = parts.size() > 1;
    for (const Clue clue : {Clue::kWorldSize, Clue::kTime, Clue::kPace, Clue::kCommand}) {
      if (was_restarted) break;
      for (const Group& whole : std::exchange(parts, {})) {
        for (Group& part : Split(whole, clue)) parts.push_back(std::move(part));
      }
    }
    const size_t first_job = jobs_.size();
    std::map<int, size_t> job_of;
    std::map<std::pair<int, int>, Group> ranks_at;  // By host and rank.
    for (Group& ranks : parts) {
      std::sort(ranks.begin(), ranks.end());
      for (const int i : ranks) {
        job_of[i] = jobs_.size();
        ranks_at[{processes_[i].host, processes_[i].rank}].push_back(i);
        processes_[i].role = kRankRole;
      }
      AddJob(ranks);
      if (was_restarted) jobs_.back().label = LifeLabel(jobs_.size() - first_job);
    }
    for (const int i : group) {
      if (!job_of.contains(i)) {
        const auto ranks = ranks_at.find({processes_[i].host, processes_[i].rank});
        const int owner = ranks == ranks_at.end() ? -1 : OwnerOf(processes_[i], ranks->second);
        job_of[i] = owner < 0 ? first_job : job_of[owner];
        MarkAsHelper(processes_[i], owner < 0 ? nullptr : &processes_[owner]);
      }
      jobs_[job_of[i]].processes.push_back(i);
    }
  }

  static void MarkAsHelper(ProcessProfile& helper, ProcessProfile* rank) {
    if (helper.role.empty()) helper.role = helper.rank == kNoRank ? kOtherRole : kWorkerRole;
    if (helper.rank == kNoRank) return;
    absl::StrAppend(&helper.label, " (pid ", helper.pid, ")");
    if (rank == nullptr || !helper.steps.empty()) return;
    rank->worker_times.insert(rank->worker_times.end(), helper.code_times.begin(),
                              helper.code_times.end());
  }

  // Some frameworks tell nobody their ranks. Processes that are known to be no rank are compared
  // only if they enter collectives.
  void AddJobWithoutRanks(const Group& group) {
    Job& job = jobs_.emplace_back(Job{.name = record(group[0]).job(), .processes = group});
    for (const int i : group) {
      ProcessProfile& process = processes_[i];
      const bool may_be_rank =
          process.role.empty() || process.role == kRankRole ||
          (process.role == kOtherRole && (process.is_imported || !process.collectives.empty()));
      if (may_be_rank) job.members.push_back(i);
      MarkAsHelper(process, nullptr);
    }
  }

  void AddJob(const Group& ranks) {
    Job& job = jobs_.emplace_back(Job{.name = record(ranks[0]).job()});
    job.is_ambiguous = RepeatsARank(ranks);
    std::set<int> captured;
    for (const int i : ranks) {
      job.world_size =
          std::max<int64_t>({job.world_size, record(i).world_size(), LeastWorldSizeOf(record(i))});
      if (!WasCaptured(record(i))) continue;
      captured.insert(processes_[i].rank);
      if (!job.is_ambiguous) job.members.push_back(i);
    }
    job.is_whole = job.world_size == 0 || std::ssize(job.members) == job.world_size;
    for (const v1::Process* other : unselected_) {
      if (other->job() != job.name || other->rank() < 0 || other->role() == kWorkerRole ||
          (job.name.empty() && other->world_size() != record(ranks[0]).world_size())) {
        continue;
      }
      job.is_whole = job.is_whole && captured.contains(other->rank());
      job.world_size = std::max(job.world_size, LeastWorldSizeOf(*other));
      if (WasCaptured(*other)) captured.insert(other->rank());
    }
    int64_t next = 0;
    for (const int rank : captured) {
      if (rank >= job.world_size) break;
      if (rank > next) job.uncaptured_ranks.emplace_back(next, rank - 1);
      next = std::max(next, int64_t{rank} + 1);
    }
    if (next < job.world_size) job.uncaptured_ranks.emplace_back(next, job.world_size - 1);
  }

  std::span<const v1::Process* const> records_;
  std::span<const v1::Process* const> unselected_;
  std::vector<ProcessProfile>& processes_;
  std::vector<Job> jobs_;
};

void OrderProcessesByJob(Profile& profile) {
  std::vector<ProcessProfile> ordered;
  std::vector<int> places(profile.processes.size());
  ordered.reserve(places.size());
  for (int number = 0; number < std::ssize(profile.jobs); ++number) {
    Job& job = profile.jobs[number];
    for (int& i : job.processes) {
      places[i] = static_cast<int>(ordered.size());
      ordered.emplace_back(std::move(profile.processes[i])).job = number;
      i = places[i];
    }
    for (int& i : job.members) i = places[i];
  }
  profile.processes = std::move(ordered);
}

void NameJobs(Profile& profile) {
  std::map<std::string, int> uses;
  const auto has_ranks = [&](const Job& job) {
    return job.world_size > 0 ||
           (!job.members.empty() && profile.processes[job.members[0]].rank != kNoRank);
  };
  // So far only the lives of a job that was restarted have labels. They count as one job.
  const auto with_ranks = std::ranges::count_if(
      profile.jobs, [&](const Job& job) { return has_ranks(job) && !IsLaterLife(job); });
  const auto at_work = std::ranges::count_if(profile.jobs, [&](const Job& job) {
    return !IsLaterLife(job) && std::ranges::any_of(job.processes, [&](int i) {
      return TakesPart(profile.processes[i]) || !profile.processes[i].gpus.empty();
    });
  });
  int number = 0;
  for (Job& job : profile.jobs) {
    const bool is_life = !job.label.empty();
    if (!IsLaterLife(job)) ++number;
    const std::string numbered = absl::StrCat("job ", number);
    if (job.name.empty()) job.name = numbered;
    job.shared_name = job.name;
    if (const int use = ++uses[job.name]; use > 1) absl::StrAppend(&job.name, " #", use);
    if (is_life) {
      if (with_ranks > 1) absl::StrAppend(&job.label, " of ", numbered);
    } else if (with_ranks > 1 || at_work > 1) {
      job.label =
          has_ranks(job) ? numbered : "the job of " + profile.processes[job.processes[0]].label;
    }
    for (const int i : job.processes) {
      ProcessProfile& process = profile.processes[i];
      if ((with_ranks > 1 || is_life) && process.rank != kNoRank) {
        absl::StrAppend(&process.label, " of ", job.label);
      }
    }
  }
}

}  // namespace

void AssignJobs(std::span<const v1::Process* const> records,
                std::span<const v1::Process* const> unselected, Profile& profile) {
  profile.jobs = JobFinder(records, unselected, profile).Find();
  OrderProcessesByJob(profile);
  NoteRestarts(profile);
  NameJobs(profile);
  for (const Job& job : profile.jobs) {
    if (job.uncaptured_ranks.empty()) continue;
    profile.notes.push_back(absl::StrCat("Not captured: ", UncapturedRanksText(job),
                                         ". The other ranks may be waiting for what is missing."));
  }
}

}  // namespace planetrace::report
