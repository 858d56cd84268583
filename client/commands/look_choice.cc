#include "client/commands/look_choice.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "client/commands/judgement.h"
#include "client/diagnose/diagnosis.h"
#include "client/diagnose/hangs/hangs.h"
#include "client/session/jobs.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr absl::Duration kUsualPast = absl::Minutes(5);
constexpr absl::Duration kLongestPast = absl::Hours(7 * 24);
constexpr int64_t kStepsOfPast = 3 * kStepsToJudge;
// Samples at 10 Hz need about this long to name a function.
constexpr absl::Duration kLeastHistory = absl::Seconds(5);
// The history samples a tenth as often as a look, so this much of it has as many samples as one.
constexpr absl::Duration kHistoryAsFineAsLook = absl::Seconds(50);
// Ranks that have made no step yet are taken to be starting for this long.
constexpr absl::Duration kLongestStartUp = absl::Minutes(1);
constexpr absl::Duration kLeastGpuLook = absl::Seconds(3);
constexpr absl::Duration kLongestGpuLook = absl::Minutes(1);
constexpr int64_t kStepsOfGpuLook = 6;  // Five whole ones.
constexpr absl::Duration kLookWithoutSteps = absl::Seconds(5);

// A process as a daemon's history lists it. That has those which run, and those which failed.
struct ListedProcess {
  const v1::Process* process;
  const v1::Progress* progress;
  absl::Duration age;
  absl::Duration still;  // Since its last progress.
  std::optional<absl::Duration> failed_ago;
};

std::vector<ListedProcess> ListedProcesses(std::span<const v1::ListProcessesResponse> answers) {
  std::vector<ListedProcess> listed;
  for (const v1::ListProcessesResponse& answer : answers) {
    const auto ago = [&](int64_t ns) {
      return absl::Nanoseconds(answer.history().now_ns()) - absl::Nanoseconds(ns);
    };
    std::map<uint32_t, const v1::Process*> processes;
    for (const v1::Process& process : answer.host().processes()) processes[process.id()] = &process;
    for (const v1::Progress& progress : answer.history().progress()) {
      const auto process = processes.find(progress.process_id());
      if (process == processes.end()) continue;
      listed.push_back(
          {process->second, &progress, ago(progress.since_ns()), ago(progress.progress_ns())});
      if (progress.ended_ns() != 0) listed.back().failed_ago = ago(progress.ended_ns());
    }
  }
  return listed;
}

// A shell, a notebook or a viewer may run beside the job, and may fail without anybody caring.
bool IsOfJob(const ListedProcess& one) { return IsRank(*one.process) || one.progress->steps() > 0; }

// What became of the last run of a job in which a process failed.
struct FailedRun {
  absl::Duration first_ago;
  absl::Duration last_ago;
  bool has_survivors = false;
};

std::vector<FailedRun> FailedRunsOf(const std::vector<ListedProcess>& listed) {
  std::map<std::string, std::vector<const ListedProcess*>> jobs;
  for (const ListedProcess& one : listed) jobs[one.process->job()].push_back(&one);
  std::vector<FailedRun> runs;
  for (const auto& [name, processes] : jobs) {
    const ListedProcess& latest = *std::ranges::min(processes, {}, [](const ListedProcess* one) {
      return one->failed_ago.value_or(absl::InfiniteDuration());
    });
    if (!latest.failed_ago) continue;
    FailedRun run{*latest.failed_ago, *latest.failed_ago};
    // The others of its run may have gone long before it, or may still be waiting for it.
    for (const ListedProcess* one : processes) {
      if (one->age < run.last_ago) continue;
      if (!one->failed_ago) {
        run.has_survivors = true;
      } else if (*one->failed_ago < latest.age) {
        run.first_ago = std::max(run.first_ago, *one->failed_ago);
      }
    }
    runs.push_back(run);
  }
  std::ranges::sort(runs, {}, &FailedRun::last_ago);
  return runs;
}

// The more ranks there are, the fewer steps of each are worth the download.
absl::Duration PastOfSummaries(const std::vector<ListedProcess>& listed, int64_t summary_kept) {
  constexpr absl::Duration kLeastPast = absl::Seconds(30);
  absl::Duration step;
  for (const ListedProcess& one : listed) {
    step = std::max(step, absl::Nanoseconds(one.progress->usual_step_ns()));
  }
  if (step == absl::ZeroDuration()) return kUsualPast;
  // A look from now on adds some steps, and the pace may have been higher.
  const absl::Duration most = step * (summary_kept * 2 / 3);
  return std::min({std::max(step * (summary_kept / 5), kLeastPast), most, kUsualPast});
}

// What the history has of the processes of one job that still run.
struct RunningJob {
  bool has_ranks = false;
  bool uses_gpu = false;
  bool is_stopped = false;  // It hangs, or has lost a rank.
  bool has_unexplained_straggler = false;
  int64_t steps = 0;  // These three are of the process that has the most.
  absl::Duration in_steps;
  absl::Duration age;
};

std::vector<RunningJob> RunningJobsOf(const report::Profile& profile,
                                      std::span<const report::Finding> findings) {
  std::vector<RunningJob> jobs;
  for (const report::Job& job : profile.jobs) {
    std::optional<RunningJob> running;
    int64_t began_ps = INT64_MAX;
    for (const int i : job.processes) {
      const report::ProcessProfile& process = profile.processes[i];
      if (process.ending || process.pid == 0 || process.seen.end_ps == 0) continue;
      if (!running) running.emplace();
      began_ps = std::min(began_ps, process.seen.start_ps);
      running->has_ranks |= process.rank != kNoRank;
      running->uses_gpu |= process.shows_gpu;
      if (process.step_times.count() <= running->steps) continue;
      running->steps = process.step_times.count();
      running->in_steps = absl::Nanoseconds(process.step_times.total_ns());
    }
    if (!running) continue;
    running->age = absl::Nanoseconds(report::ToNs(profile.window.end_ps - began_ps));
    // A death from before these processes began is of an earlier life of the job.
    const bool has_lost_rank = std::ranges::any_of(job.processes, [&](int i) {
      const report::ProcessProfile& process = profile.processes[i];
      const auto is_its_death = [&](const report::Finding& finding) {
        return finding.kind == "died" && finding.pid == process.pid;
      };
      return process.ending && process.ending->time_ps > began_ps &&
             std::ranges::any_of(findings, is_its_death);
    });
    const bool hangs = std::ranges::any_of(findings, [&](const report::Finding& finding) {
      return report::IsAboutHang(finding) && finding.job == job.name;
    });
    running->is_stopped = has_lost_rank || (hangs && running->age >= kLeastHistory);
    running->has_unexplained_straggler = std::ranges::any_of(findings, [&](const auto& finding) {
      return finding.kind == "straggler" && finding.job == job.name &&
             finding.cause == report::RootCause::kUnknown;
    });
    jobs.push_back(*running);
  }
  return jobs;
}

// Empty if it has enough.
std::string WhatHistoryLacks(const RunningJob& job, bool has_findings) {
  const auto only = [](absl::Duration length) {
    return "The history holds only " + FormatNanoseconds(absl::ToDoubleNanoseconds(length));
  };
  if (job.age < kLeastHistory) return only(job.age) + " of the job";
  if (job.steps == 0) {
    return job.has_ranks && job.age < kLongestStartUp ? "The history holds no step yet" : "";
  }
  if (job.steps < kStepsToJudge) return "The history holds only " + Plural(job.steps, "step");
  // It takes longer to rule out every fault, such as a leak, than to find one.
  return job.in_steps < (has_findings ? kLeastHistory / 2 : 2 * kLeastHistory)
             ? only(job.in_steps) + " of steps"
             : "";
}

}  // namespace

PastChoice ChoosePast(std::span<const v1::ListProcessesResponse> answers, uint32_t summary_kept) {
  std::vector<ListedProcess> listed = ListedProcesses(answers);
  if (std::ranges::any_of(listed, IsOfJob)) std::erase_if(listed, std::not_fn(IsOfJob));
  const absl::Duration usual =
      summary_kept == 0 ? kUsualPast : PastOfSummaries(listed, summary_kept);
  PastChoice choice{usual};
  bool any_runs = false;
  for (const ListedProcess& one : listed) {
    if (one.failed_ago) continue;
    any_runs = true;
    const absl::Duration step = absl::Nanoseconds(one.progress->usual_step_ns());
    choice.last = std::max(choice.last, kStepsOfPast * step);
    // A job that stands still has its steps further back.
    if (one.progress->steps() == 0) continue;
    choice.last = std::max(choice.last, std::min(one.still + usual, kUsualPast));
  }
  const std::vector<FailedRun> runs = FailedRunsOf(listed);
  for (const FailedRun& run : runs) {
    if (run.has_survivors || (!any_runs && &run == runs.data())) {
      choice.last = std::max(choice.last, run.first_ago + usual);
    }
  }
  const auto older = std::ranges::upper_bound(runs, choice.last, {}, &FailedRun::last_ago);
  if (any_runs && older != runs.end()) choice.older_failure = older->last_ago;
  choice.last = std::min(choice.last, kLongestPast);
  return choice;
}

bool IsIncident(const report::Finding& finding) {
  // A hang is still there, but only its past shows how long it has lasted, and what led to it.
  return report::IsStop(finding) || finding.when.ps() > 0 || finding.kind == "slow_steps" ||
         finding.kind == "recompilation" || finding.kind == "memory_growth";
}

std::optional<LiveLook> ChooseLiveLook(const report::Profile& profile,
                                       std::span<const report::Finding> findings) {
  std::vector<RunningJob> jobs = RunningJobsOf(profile, findings);
  const auto is_bystander = [](const RunningJob& job) {
    return !job.has_ranks && !job.uses_gpu && job.steps == 0;
  };
  if (!findings.empty() || !std::ranges::all_of(jobs, is_bystander)) {
    std::erase_if(jobs, is_bystander);
  }
  const bool has_steps = profile.step_times.count() > 0;
  std::optional<LiveLook> look;
  for (const RunningJob& job : jobs) {
    if (job.is_stopped) continue;
    if (std::string lack = WhatHistoryLacks(job, !findings.empty()); !lack.empty())
      return LiveLook{std::move(lack)};
    // A GPU job gets its look below, and one that is cut to its steps.
    if (job.has_unexplained_straggler && !job.uses_gpu && job.in_steps < kHistoryAsFineAsLook) {
      // The coarse samples would weigh as much as the fine ones, and bring their noise along. So
      // the past is kept only if it shows something that may not come again.
      return LiveLook{
          .reason = "The history's samples are too few to say where the slow rank loses its time",
          .needs_past = findings.size() > 1 || IsIncident(findings[0])};
    }
    if (job.steps == 0 && findings.empty()) {
      if (!look)
        look = {"The job has no steps, and the history's samples are too few to show slow calls",
                kLookWithoutSteps};
      look->duration = std::max(*look->duration, kLookWithoutSteps);
      // Minutes of coarse samples would outweigh the fine ones.
      look->needs_past = has_steps;
    }
    if (!job.uses_gpu) continue;
    if (!look) look = {"The job uses a GPU, and the history has no kernels", kLeastGpuLook};
    const absl::Duration step = job.in_steps / std::max<int64_t>(job.steps, 1);
    look->duration = std::clamp(kStepsOfGpuLook * step, *look->duration, kLongestGpuLook);
  }
  return look;
}

absl::Duration TimeToAttach(std::span<const v1::ListProcessesResponse> answers) {
  absl::Duration step;
  for (const ListedProcess& one : ListedProcesses(answers)) {
    if (one.failed_ago) continue;
    const int64_t usual_ns = one.progress->usual_step_ns();
    step = std::max(step, absl::Nanoseconds(
                              usual_ns != 0 ? usual_ns : one.progress->last_step().duration_ns()));
  }
  return std::min(2 * step, 2 * kLongestGpuLook);
}

Scouts ChooseScouts(std::span<const v1::ListProcessesResponse> answers) {
  constexpr size_t kScouts = 4;
  constexpr size_t kLeastHosts = 32;
  if (answers.size() < kLeastHosts) return {};
  Scouts scouts{.gpu_look = kLeastGpuLook};
  for (const ListedProcess& one : ListedProcesses(answers)) {
    if (!IsOfJob(one)) continue;
    const absl::Duration step = absl::Nanoseconds(one.progress->usual_step_ns());
    if (one.failed_ago || step == absl::ZeroDuration() || one.still > 3 * step + kLeastGpuLook)
      return {};
    scouts.gpu_look = std::clamp(kStepsOfGpuLook * step, scouts.gpu_look, kLongestGpuLook);
  }
  for (const v1::ListProcessesResponse& answer : answers) {
    if (scouts.addresses.size() < kScouts && !answer.history().progress().empty()) {
      scouts.addresses.insert(answer.host().address());
    }
  }
  return scouts;
}

std::string DoubtAboutHang(const report::Profile& profile) {
  constexpr double kLeastStandstillNs = 4e9;
  constexpr double kSettledNs = 35e9;  // The 30 s of docs/hangs.md, and some to spare.
  for (const report::Job& job : profile.jobs) {
    int64_t last_step_ps = profile.window.start_ps;
    double step_ns = 0;
    bool runs = false;
    for (const int i : job.processes) {
      const report::ProcessProfile& process = profile.processes[i];
      runs |= !process.ending && process.pid != 0;
      if (process.steps.empty()) continue;
      last_step_ps = std::max(last_step_ps, process.has_more_steps ? profile.window.end_ps
                                                                   : process.steps.back().end_ps);
      step_ns = std::max(step_ns, process.step_times.mean_ns());
    }
    const bool is_bystander = step_ns == 0 && job.world_size == 0 && profile.step_times.count() > 0;
    const double still_ns = report::ToNs(profile.window.end_ps - last_step_ps);
    if (!runs || is_bystander || still_ns >= kSettledNs ||
        (step_ns > 0 && still_ns < std::max(kLeastStandstillNs, 2 * step_ns))) {
      continue;
    }
    return absl::StrCat("`why -d 40s` would settle whether it hangs: no step ended in the last ",
                        FormatNanoseconds(still_ns),
                        ", and a hang at work, as in a checkpoint, takes 30 s to tell.");
  }
  return "";
}

}  // namespace planetrace
