#include "client/watch/incident_detector.h"

#include <algorithm>
#include <csignal>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "proto/base/exit_text.h"
#include "proto/base/outcome.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr int64_t kSecondNs = 1'000'000'000;
// By then the daemon has a whole chunk of samples from the standstill to tell work from waiting.
constexpr int64_t kLeastHangNs = 20 * kSecondNs;
constexpr int64_t kHangInUsualSteps = 5;
constexpr int64_t kHangInLongestSteps = 2;
// For a job that is starting, compiling or busy.
constexpr int64_t kLongHangNs = 600 * kSecondNs;
constexpr double kBusyShare = 0.25;
constexpr int64_t kSlowInUsualSteps = 3;
constexpr int64_t kLeastSlowExcessNs = kSecondNs;
// Hosts hear of one event at slightly different times, and in any order.
constexpr int64_t kSettleNs = kSecondNs;
constexpr int64_t kProgressAfterDeathNs = 5 * kSecondNs;
// A job that keeps being restarted and dies the same way gets this many sessions an hour.
constexpr int kMostAlikeDeaths = 3;
constexpr int64_t kAlikeDeathsNs = 3600 * kSecondNs;
// Longer than daemons list a process that failed.
constexpr int64_t kDetectorMemoryNs = 25 * 3600 * kSecondNs;
constexpr size_t kMaxPrecedents = 10'000;

bool HasEnded(const WatchedProcess& one) { return one.progress.ended_ns() != 0; }

// A process may take long to end after its exception, while its peers fail.
int64_t DeathNs(const WatchedProcess& one) {
  const v1::Exit& exit = one.process.exit();
  if (exit.exception_time_ns() != 0) return exit.exception_time_ns();
  return exit.time_ns() != 0 ? exit.time_ns() : one.progress.ended_ns();
}

// The peers of a process that is killed may fail before its daemon has noticed. So a death that
// looks like a consequence counts as later.
int64_t DeathOrderNs(const WatchedProcess& one) {
  const v1::Exit& exit = one.process.exit();
  const bool is_terminated = exit.exception().empty() && exit.signal() == SIGTERM;
  return DeathNs(one) + (RaisedOverPeer(exit) || is_terminated ? kSettleNs : 0);
}

bool HasDied(const WatchedProcess& one, bool job_has_ranks) {
  const bool is_rank = one.process.role() == kRankRole || one.progress.has_last_step();
  return (HasEnded(one) || !one.process.exit().exception().empty()) &&
         IsDeath(one.process, is_rank, job_has_ranks);
}

}  // namespace

IncidentDetector::Precedent& IncidentDetector::Open(IncidentKind kind, const std::string& job,
                                                    int64_t time_ns, std::string summary) {
  changed_.insert(++last_id_);
  return precedents_[last_id_] = {
             {last_id_, kind, time_ns, job, std::move(summary)}, "", 0, time_ns};
}

void IncidentDetector::Repeat(uint64_t id) {
  const auto found = precedents_.find(id);
  if (found == precedents_.end()) return;
  ++found->second.incident.repeats;
  changed_.insert(id);
}

void IncidentDetector::JudgeDeath(const std::string& name, Job& job, const WatchedProcess& dead,
                                  int64_t now_ns) {
  const int64_t time_ns = DeathNs(dead);
  if (time_ns < began_ns_) return;
  // A process that began after the trouble is of the job's next life.
  if (job.trouble && dead.progress.since_ns() <= job.trouble->time_ns) {
    job.trouble->is_death = true;
    return Repeat(job.trouble->incident);
  }
  job.trouble = {.time_ns = time_ns, .noticed_ns = now_ns, .is_death = true};
  if (WasInterrupted(dead.process.exit())) return;

  const std::string how = ExitText(dead.process);
  const std::string cause = absl::StrCat(name, " ", dead.process.rank(), " ", how);
  std::vector<uint64_t> alike;
  for (const auto& [id, earlier] : precedents_) {
    if (earlier.cause == cause && time_ns - earlier.last_ns < kAlikeDeathsNs) alike.push_back(id);
  }
  if (alike.size() >= kMostAlikeDeaths) return Repeat(job.trouble->incident = alike.back());

  Precedent& opened = Open(IncidentKind::kDeath, name, time_ns,
                           absl::StrCat(ProcessLabel(dead.process), " on ", dead.host, " ", how));
  opened.cause = cause;
  opened.incident.host = dead.host;
  opened.incident.pid = dead.process.pid();
  opened.incident.rank = dead.process.rank();
  if (dead.progress.has_last_step()) opened.incident.step = dead.progress.last_step().number() + 1;
  job.trouble->incident = opened.incident.id;
}

void IncidentDetector::JudgeDeaths(const std::string& name, Job& job, const Processes& processes,
                                   int64_t now_ns) {
  const bool has_ranks =
      absl::c_any_of(processes, [](const auto* one) { return one->process.role() == kRankRole; });
  Processes dead;
  for (const WatchedProcess* one : processes) {
    if (const auto judged = judged_deaths_.find(one->key); judged != judged_deaths_.end()) {
      judged->second = now_ns;
    } else if (HasDied(*one, has_ranks)) {
      dead.push_back(one);
    }
  }
  if (absl::c_none_of(dead, [&](const auto* one) { return now_ns - DeathNs(*one) >= kSettleNs; })) {
    return;
  }
  std::ranges::sort(dead, {}, [](const WatchedProcess* one) { return DeathOrderNs(*one); });
  for (const WatchedProcess* one : dead) {
    judged_deaths_[one->key] = now_ns;
    JudgeDeath(name, job, *one, now_ns);
  }
}

void IncidentDetector::JudgeSteps(const std::string& name, Job& job, const Processes& processes) {
  std::vector<const v1::Progress::Step*> steps;
  for (const WatchedProcess* one : processes) {
    for (const v1::Progress::Step& step : one->progress.slow_steps()) {
      const int64_t least_ns =
          std::max(kSlowInUsualSteps * step.usual_ns(), step.usual_ns() + kLeastSlowExcessNs);
      if (step.duration_ns() >= least_ns) steps.push_back(&step);
    }
  }
  std::ranges::sort(steps, {}, &v1::Progress::Step::start_ns);
  for (const v1::Progress::Step* step : steps) {
    // One stall is in every rank's list, under one number or the next.
    const int64_t ns = step->duration_ns();
    const int64_t end_ns = step->start_ns() + ns;
    if (step->start_ns() + ns / 2 <= job.steps_judged_until_ns || end_ns < began_ns_) continue;
    job.steps_judged_until_ns = end_ns;
    if (job.trouble && end_ns > job.trouble->time_ns) continue;

    const auto is_alike = [&](const auto& entry) {
      const Precedent& earlier = entry.second;
      return earlier.incident.job == name && ns < earlier.step_ns * 3 / 2 &&
             ns > earlier.step_ns * 2 / 3;
    };
    if (const auto alike = absl::c_find_if(precedents_, is_alike); alike != precedents_.end()) {
      alike->second.last_ns = end_ns;
      Repeat(alike->first);
      continue;
    }
    Precedent& opened =
        Open(IncidentKind::kSlowStep, name, step->start_ns(),
             absl::StrCat("step ", step->number(), " took ", FormatNanoseconds(ns), ", where ",
                          FormatNanoseconds(step->usual_ns()), " is usual",
                          step->has_compilation() ? "; it compiled" : ""));
    opened.step_ns = ns;
    opened.incident.step = step->number();
  }
}

void IncidentDetector::JudgeStandstill(const std::string& name, Job& job, const Processes& living,
                                       int64_t now_ns) {
  int64_t progress_ns = 0;
  int64_t patience_ns = kLeastHangNs;
  int64_t usual_ns = 0;
  std::optional<int64_t> step;
  bool is_working = false;
  bool is_in_collective = false;
  for (const WatchedProcess* one : living) {
    const v1::Progress& progress = one->progress;
    const bool is_rank = one->process.role() == kRankRole || progress.has_last_step();
    if (!is_rank && one->process.role() != kWorkerRole) continue;
    is_working |= progress.is_compiling() || progress.busy_share() >= kBusyShare;
    if (!is_rank) continue;
    is_in_collective |= progress.is_in_collective();
    progress_ns = std::max({progress_ns, progress.progress_ns(), progress.since_ns()});
    usual_ns = std::max(usual_ns, progress.usual_step_ns());
    patience_ns = std::max({patience_ns, kHangInUsualSteps * usual_ns,
                            kHangInLongestSteps * progress.longest_step_ns()});
    if (progress.has_last_step())
      step = std::max(step.value_or(0), progress.last_step().number() + 1);
  }
  if (job.trouble) {
    // The survivors of a death may finish what they were doing.
    const int64_t over_ns =
        job.trouble->noticed_ns + (job.trouble->is_death ? kProgressAfterDeathNs : 0);
    if (progress_ns <= over_ns) return;
    job.steps_judged_until_ns = std::max(job.steps_judged_until_ns, progress_ns);
    job.trouble.reset();
  }
  // With no steps and no collective, it may be a server or a shell that has nothing to do.
  if (!step && !is_in_collective) return;
  if (usual_ns == 0 || is_working) patience_ns = std::max(patience_ns, kLongHangNs);
  if (now_ns - progress_ns < patience_ns) return;

  Precedent& opened = Open(
      IncidentKind::kHang, name, progress_ns,
      absl::StrCat("no progress for ", FormatNanoseconds(now_ns - progress_ns),
                   step ? absl::StrCat(" in step ", *step) : "",
                   usual_ns != 0 ? ", where a step takes " + FormatNanoseconds(usual_ns) : ""));
  opened.incident.step = step;
  job.trouble = {.incident = opened.incident.id, .time_ns = now_ns, .noticed_ns = now_ns};
}

void IncidentDetector::Forget(int64_t now_ns) {
  const int64_t oldest_ns = now_ns - kDetectorMemoryNs;
  std::erase_if(jobs_, [&](const auto& entry) { return entry.second.seen_ns < oldest_ns; });
  std::erase_if(judged_deaths_, [&](const auto& entry) { return entry.second < oldest_ns; });
  std::erase_if(precedents_, [&](const auto& entry) { return entry.second.last_ns < oldest_ns; });
  while (precedents_.size() > kMaxPrecedents) precedents_.erase(precedents_.begin());
}

std::vector<Incident> IncidentDetector::Observe(std::span<const WatchedProcess> processes,
                                                int64_t now_ns) {
  Forget(now_ns);
  std::map<std::string, Processes> by_job;
  for (const WatchedProcess& one : processes) by_job[one.process.job()].push_back(&one);
  for (auto& [name, members] : by_job) {
    Job& job = jobs_[name];
    job.seen_ns = now_ns;
    JudgeDeaths(name, job, members, now_ns);
    JudgeSteps(name, job, members);
    std::erase_if(members, [](const WatchedProcess* one) { return HasEnded(*one); });
    JudgeStandstill(name, job, members, now_ns);
  }
  std::vector<Incident> incidents;
  for (const uint64_t id : std::exchange(changed_, {}))
    incidents.push_back(precedents_[id].incident);
  return incidents;
}

}  // namespace planetrace
