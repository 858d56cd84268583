#include "client/diagnose/deaths/death_order.h"

#include <csignal>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "client/diagnose/hangs/members.h"
#include "proto/base/exit_text.h"
#include "proto/xplane/time_base.h"

namespace planetrace::report {
namespace {

constexpr int64_t kPsPerMs = 1'000'000'000;
// How much later than its death the daemon may notice a process's end.
constexpr int64_t kLatestNoticePs = 3000 * kPsPerMs;
// Kills that are noticed this close together may have come in any order.
constexpr int64_t kSimultaneousKillsPs = 20 * kPsPerMs;
// What is assumed of a host whose clock has no bound.
constexpr int64_t kAssumedClockBoundPs = 1000 * kPsPerMs;
// NCCL's watchdog aborts a process whose collective has been open for long.
constexpr int64_t kCollectiveTimeoutPs = 2000 * kPsPerMs;
// How long a rank may take to fail over its worker, and to clean up before its exception is seen.
constexpr int64_t kWorkerToRankPs = 60'000 * kPsPerMs;
constexpr int64_t kCleanUpPs = 10'000 * kPsPerMs;
// How long a scheduler may take to signal all ranks, and they to end.
constexpr int64_t kCancellationPs = 10'000 * kPsPerMs;
// How long after its last collective a host that runs ahead of its GPU may still end the step.
constexpr int64_t kRestOfStepPs = 1000 * kPsPerMs;

bool WasInLongCollective(const ProcessProfile& process) {
  if (!process.open.empty()) return process.open[0].ps() >= kCollectiveTimeoutPs;
  // NCCL's plugin shows no ends. There it is one after which the process has not gone on.
  int64_t queued_ps = INT64_MIN;
  for (const analysis::CollectiveSeries& series : process.series) {
    if (series.is_only_queued) queued_ps = std::max(queued_ps, series.last.start_ps);
  }
  if (queued_ps == INT64_MIN) return false;
  const int64_t wait_ps = process.ending->time_ps - queued_ps;
  return wait_ps >= kCollectiveTimeoutPs &&
         (process.steps.empty() || ToNs(wait_ps) >= 2 * process.step_times.PercentileNs(50)) &&
         hang::LastStepEndPs(process).value_or(queued_ps) <= queued_ps + kRestOfStepPs;
}

Manner MannerOf(const v1::Exit& exit, bool waited_for_peers) {
  if (waited_for_peers) return Manner::kConsequence;
  // The other end of these may be a peer, or just as well a file server.
  for (const char* type : {"Connection", "BrokenPipeError", "EOFError"}) {
    if (absl::StartsWith(exit.exception(), type)) return Manner::kUnclear;
  }
  if (!exit.exception().empty() || exit.out_of_memory()) return Manner::kOwnFailure;
  if (exit.signal() == SIGTERM) return Manner::kConsequence;
  if (exit.has_code()) return Manner::kUnclear;
  return exit.signal() == 0 || exit.signal() == SIGKILL ? Manner::kKilled : Manner::kOwnFailure;
}

Death DeathOf(const Profile& profile, const ProcessProfile& process) {
  const Ending& ending = *process.ending;
  const v1::Exit& exit = ending.record.exit();
  const int64_t bound_ns = profile.hosts[process.host].clock_bound_ns;
  static const LazyRE2 kTimeoutType = {R"(^[\w.]*Timeout)"};
  const bool gave_up = exit.exception().empty()
                           ? exit.signal() == SIGABRT
                           : RE2::PartialMatch(exit.exception(), *kTimeoutType);
  const bool waited_for_peers = RaisedOverPeer(exit) || (gave_up && WasInLongCollective(process));
  return {.process = &process,
          .time_ps = ending.time_ps,
          .earliest_ps = exit.exception().empty()
                             ? std::clamp(process.last_sample_ps, ending.time_ps - kLatestNoticePs,
                                          ending.time_ps)
                             : ending.time_ps,
          .bound_ps = bound_ns < 0 ? kAssumedClockBoundPs : std::min(bound_ns, kDayNs) * 1000,
          .manner = MannerOf(exit, waited_for_peers),
          .waited_for_peers = waited_for_peers};
}

int64_t ClockSlackPs(const Death& a, const Death& b) {
  return a.process->host == b.process->host ? 0 : a.bound_ps + b.bound_ps;
}

// The ranks that one SIGTERM may have ended, of which `first` is the earliest.
std::vector<const Death*> TerminatedWith(const std::vector<Death>& deaths, const Death& first) {
  // A rank on another host may lose its connection before its own signal comes. One on the same
  // host would have had no time to, so there it shows that the signal was for `first` alone.
  const bool has_witness = absl::c_any_of(deaths, [&](const Death& one) {
    return one.waited_for_peers && one.process->host == first.process->host;
  });
  std::vector<const Death*> all = {&first};
  for (const Death& one : deaths) {
    const bool got_it =
        WasTerminated(one) || (!has_witness && one.record().exit().signal() == SIGTERM);
    if (got_it && &one != &first &&
        one.time_ps - first.time_ps <= kCancellationPs + ClockSlackPs(one, first)) {
      all.push_back(&one);
    }
  }
  return all;
}

// A SIGTERM is no effect if it ended one rank only, and all the others failed for having lost one.
void WeighLoneTermination(std::vector<Death>& deaths) {
  const auto lone = absl::c_find_if(deaths, WasTerminated);
  if (lone == deaths.end() || deaths.size() == 1) return;
  const bool others_lost_it = absl::c_all_of(deaths, [&](const Death& one) {
    return &one == &*lone || (RaisedOverPeer(one.record().exit()) && !RaisedTimeout(one));
  });
  if (others_lost_it && TerminatedWith(deaths, *lone).size() == 1) lone->manner = Manner::kUnclear;
}

}  // namespace

bool WasTerminated(const Death& death) {
  const v1::Exit& exit = death.record().exit();
  return exit.exception().empty() && (exit.signal() == SIGTERM || exit.code() == 128 + SIGTERM);
}

bool RaisedAlike(const Death& a, const Death& b) {
  const std::string& exception = a.record().exit().exception();
  return a.manner == Manner::kOwnFailure && b.manner == Manner::kOwnFailure && !exception.empty() &&
         exception == b.record().exit().exception() && a.process->role == b.process->role;
}

bool RaisedTimeout(const Death& death) {
  static const LazyRE2 kTimedOut = {"(?i)timed? ?out"};
  return RE2::PartialMatch(death.record().exit().exception(), *kTimedOut);
}

std::vector<Death> DeathsIn(const Profile& profile, const Job& job) {
  const auto is_rank = [](const ProcessProfile& process) {
    return process.role == kRankRole || !process.steps.empty();
  };
  const bool has_ranks =
      absl::c_any_of(job.processes, [&](int i) { return profile.processes[i].role == kRankRole; });
  std::vector<Death> deaths;
  for (const int i : job.processes) {
    const ProcessProfile& process = profile.processes[i];
    if (process.ending && IsDeath(process.ending->record, is_rank(process), has_ranks)) {
      deaths.push_back(DeathOf(profile, process));
    }
  }
  std::map<int, int64_t> rank_deaths_ps;
  for (const Death& one : deaths) {
    if (is_rank(*one.process)) rank_deaths_ps[one.process->rank] = one.time_ps;
  }
  std::erase_if(deaths, [&](const Death& one) {
    if (!has_ranks || is_rank(*one.process)) return false;
    const auto own = rank_deaths_ps.find(one.process->rank);
    return own == rank_deaths_ps.end() || own->second - one.time_ps > kWorkerToRankPs;
  });
  std::ranges::stable_sort(deaths, {}, &Death::time_ps);
  if (job.is_whole) WeighLoneTermination(deaths);
  return deaths;
}

std::vector<const Death*> FirstToGo(const std::vector<Death>& deaths) {
  const Death& earliest = deaths.front();
  std::vector<const Death*> first;
  for (const Death& one : deaths) {
    // With no samples, nothing says that a process died long before that was noticed. It is taken
    // to have only where the first death is plainly an effect.
    const bool may_be_earlier = one.process->last_stack != kNoStack || earliest.waited_for_peers;
    const int64_t from_ps = may_be_earlier ? one.earliest_ps : one.time_ps;
    // An exception is seen once it leaves the program, after a `finally` has closed its
    // connections.
    const bool cleaned_up = earliest.waited_for_peers && one.manner == Manner::kOwnFailure &&
                            !one.record().exit().exception().empty() &&
                            one.time_ps - earliest.time_ps <= kCleanUpPs;
    if (cleaned_up || from_ps - ClockSlackPs(one, earliest) <= earliest.time_ps)
      first.push_back(&one);
  }
  const Death& best = **std::ranges::min_element(first, {}, &Death::manner);
  if (WasTerminated(best)) {
    std::vector<const Death*> together = TerminatedWith(deaths, best);
    if (together.size() > 1) return together;
  }
  const int64_t margin_ps = best.record().exit().exception().empty() ? kSimultaneousKillsPs : 0;
  std::erase_if(first, [&](const Death* one) {
    return one->manner != best.manner ||
           one->time_ps - best.time_ps > margin_ps + ClockSlackPs(*one, best);
  });
  // One that runs into the same error by itself, such as a missing module, is no victim.
  const absl::flat_hash_set<const Death*> is_first(first.begin(), first.end());
  for (const Death& one : deaths) {
    if (!is_first.contains(&one) && RaisedAlike(best, one)) first.push_back(&one);
  }
  return first;
}

}  // namespace planetrace::report
