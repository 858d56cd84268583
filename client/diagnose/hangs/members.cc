#include "client/diagnose/hangs/members.h"

#include "absl/container/flat_hash_set.h"
#include "client/diagnose/untimed_samples.h"
#include "client/scan/jobs.h"
#include "proto/base/exit_text.h"

namespace planetrace::report::hang {
namespace {

constexpr int64_t kLeastPatiencePs = 2 * kSecondPs;
// Stands for the time of progress that came before the capture.
constexpr int64_t kLongAgoPs = -kSecondPs * 7 * 24 * 3600;
// A rank that gave up a collective this long ago, and has not died of it, no longer waits there.
constexpr int64_t kGivenUpPs = 10 * kSecondPs;
constexpr int64_t kSilencePs = 3 * kSecondPs / 2;

bool MakesSteps(const ProcessProfile& process) {
  return !process.steps.empty() || process.cut_step_ps > 0;
}

// Of all imports, only dumps report a group's progress. They are never in one job with anything
// else, so one is enough to tell: that of a rank which has entered nothing may report none.
bool IsFromDump(const ProcessProfile& process) {
  return process.is_imported && process.samples == 0 &&
         std::ranges::any_of(process.groups,
                             [](const analysis::Group& group) { return group.last_entered >= 0; });
}

std::vector<int> JudgedProcessesOf(const Profile& profile, const Job& job) {
  std::vector<int> judged;
  for (const int i : MembersOrAll(job)) {
    const ProcessProfile& process = profile.processes[i];
    if (HasUntimedSamples(process)) continue;
    const bool takes_part = !job.members.empty() || (!job.is_ambiguous && MakesSteps(process));
    if (takes_part && process.events + process.samples > 0) judged.push_back(i);
  }
  return judged;
}

int64_t LastFinishPs(const ProcessProfile& process) {
  int64_t last_ps = process.steps.empty() ? kLongAgoPs : process.steps.back().end_ps;
  last_ps = LastStepEndPs(process).value_or(last_ps);
  for (const analysis::CollectiveSeries& series : process.series) {
    last_ps = std::max(last_ps, series.last.end_ps);
  }
  return last_ps;
}

// Of the steps that did not fit into the list, only the lengths are known. The longest of all sets
// no example if it is a listed one, which is judged by itself, or if it may have compiled.
int64_t LongestUnlistedStepPs(const ProcessProfile& process) {
  if (!process.has_more_steps || process.steps.empty()) return 0;
  int64_t explained_ps = 0;
  for (const Step& step : process.steps) explained_ps = std::max(explained_ps, step.ps());
  for (const Compilation& one : process.signs.compilations) {
    explained_ps = std::max(explained_ps, 2 * one.ps());
  }
  const Durations& times = process.step_times;
  const double ns = times.max_ns() <= ToNs(explained_ps) ? times.PercentileNs(99) : times.max_ns();
  return static_cast<int64_t>(std::min(ns, ToNs(-kLongAgoPs)) * 1000);
}

// The longest that the process has taken from the end of one step to the end of the next.
int64_t LongestStepPs(const ProcessProfile& process) {
  const std::vector<Step>& steps = process.steps;
  int64_t longest_ps = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    const bool starts_up = i == 0 && steps.size() > 1 && step.number < kEarlySteps;
    if (starts_up) continue;
    const int64_t from_ps = i == 0 ? step.start_ps : std::min(step.start_ps, steps[i - 1].end_ps);
    longest_ps = std::max(longest_ps, step.end_ps - from_ps - step.parts.compilation_ps);
  }
  return std::max(longest_ps, LongestUnlistedStepPs(process));
}

Patience PatienceOf(const Profile& profile, const Standing& standing) {
  if (standing.is_dump) return {};
  int64_t step_ps = 0;
  int64_t pause_ps = 0;
  for (const Member& member : standing.members) {
    const ProcessProfile& process = profile.processes[member.process];
    step_ps = std::max(step_ps, LongestStepPs(process));
    for (const analysis::CollectiveSeries& series : process.series) {
      pause_ps = std::max(pause_ps, series.longest_ps);
    }
    // A step that has gone well for long may simply be a long one.
    if (!member.open.empty()) pause_ps = std::max(pause_ps, process.cut_step_ps - member.still_ps);
  }
  const int64_t watched_ps = standing.now_ps - profile.window.start_ps;
  const int64_t least_ps = std::clamp(watched_ps / 4 * 3, kShortestStayPs, kLeastPatiencePs);
  const int64_t longest_ps = std::min(step_ps > 0 ? step_ps : pause_ps, -kLongAgoPs);
  return {std::max(least_ps, 2 * longest_ps), step_ps > 0};
}

// A job may post a receive long before it needs it, or keep a send that it never waits for. So
// those are no waits while the process is busy with something else.
bool CanHoldUp(const Profile& profile, const Member& member, const OpenCollective& item) {
  const Place& place = member.place;
  if (place.waits != Place::Waits::kNo) return true;
  if (place.is_moving) return false;
  return !IsTransfer(profile, item) || !place.is_sampled || place.IsBlocked();
}

Member MemberOf(const Profile& profile, int index, const Standing& standing) {
  const ProcessProfile& process = profile.processes[index];
  const int64_t now_ps = standing.now_ps;
  Member member{.process = index, .has_exited = process.ending && process.ending->time_ps < now_ps};
  if (standing.is_dump) {
    member.still_ps = -kLongAgoPs;
    member.is_still = true;
    member.open = process.open;
    return member;
  }
  const int64_t finish_ps = LastFinishPs(process);
  int64_t since_ps = finish_ps;
  for (const OpenCollective& item : process.open) {
    const bool is_over = item.end_ps < std::max(finish_ps, now_ps - kGivenUpPs);
    if (item.start_ps >= now_ps || is_over || member.has_exited) continue;
    member.open.push_back(item);
    since_ps = std::max(since_ps, item.entered_ps);
  }
  member.still_ps = std::max<int64_t>(now_ps - since_ps, 0);
  member.is_still = member.still_ps >= kShortestStayPs;
  if (!member.is_still && !standing.ends_in_death) member.open.clear();
  if (member.has_exited) return member;
  member.place = PlaceOf(profile, process, {std::max(since_ps, profile.window.start_ps), now_ps});
  std::erase_if(member.open,
                [&](const OpenCollective& item) { return !CanHoldUp(profile, member, item); });
  const int64_t silent_ps = now_ps - process.last_sample_ps;
  if (process.last_stack != kNoStack && !process.ending && silent_ps >= kSilencePs) {
    member.silent_ps = silent_ps;
  }
  return member;
}

}  // namespace

Standing StandingOf(const Profile& profile, const Job& job) {
  const std::vector<int> judged = JudgedProcessesOf(profile, job);
  Standing standing{.now_ps = profile.window.end_ps};
  int64_t last_seen_ps = profile.window.start_ps;
  for (const int i : judged) {
    const ProcessProfile& process = profile.processes[i];
    standing.is_dump = standing.is_dump || IsFromDump(process);
    last_seen_ps = std::max(last_seen_ps, process.seen.end_ps);
    for (const OpenCollective& item : process.open) {
      last_seen_ps = std::max(last_seen_ps, item.end_ps);
    }
    if (!process.ending) {
      // With no samples, a process that hangs writes nothing.
      if (process.samples == 0 && !process.is_imported) last_seen_ps = profile.window.end_ps;
    } else if (HasFailed(process.ending->record)) {
      standing.ends_in_death = true;
      standing.now_ps = std::min(standing.now_ps, process.ending->time_ps);
    }
  }
  standing.now_ps = std::min(standing.now_ps, last_seen_ps);
  const bool is_too_short = standing.now_ps - profile.window.start_ps < kShortestStayPs;
  if (is_too_short && !standing.is_dump) return standing;
  standing.members.reserve(judged.size());
  for (const int i : judged) standing.members.push_back(MemberOf(profile, i, standing));
  absl::flat_hash_set<int> answering_hosts;
  for (const int i : job.processes) {
    const ProcessProfile& process = profile.processes[i];
    if (standing.now_ps - process.last_sample_ps < kSilencePs) answering_hosts.insert(process.host);
  }
  for (Member& member : standing.members) {
    const ProcessProfile& process = profile.processes[member.process];
    // A daemon that answers says of a stopped process that its recording is partial. Where both are
    // complete, the host may have been captured at another time than the rest.
    const bool daemon_misses_it =
        profile.hosts[process.host].status == kComplete && process.status == kPartial;
    member.host_is_silent = !answering_hosts.contains(process.host) && !daemon_misses_it;
  }
  standing.patience = PatienceOf(profile, standing);
  return standing;
}

std::optional<int64_t> LastStepEndPs(const ProcessProfile& process) {
  if (process.steps.empty()) return std::nullopt;
  const int64_t listed_ps = process.steps.back().end_ps;
  if (!process.has_more_steps) return listed_ps;
  if (process.training.end_ps <= listed_ps) return std::nullopt;
  // Training time includes the steps that the recording cuts, at its start and at its end.
  const int64_t cut_at_start_ps = std::clamp<int64_t>(
      process.steps.front().start_ps - process.training.start_ps, 0, process.cut_step_ps);
  return std::max(listed_ps, process.training.end_ps - (process.cut_step_ps - cut_at_start_ps));
}

std::span<const int> ProcessesOfRank(const Profile& profile, const Job& job, int rank) {
  // Those with no rank are listed last.
  const auto rank_of = [&](int i) { return static_cast<unsigned>(profile.processes[i].rank); };
  const auto wanted = static_cast<unsigned>(rank);
  return {std::ranges::lower_bound(job.processes, wanted, {}, rank_of),
          std::ranges::upper_bound(job.processes, wanted, {}, rank_of)};
}

bool IsTransfer(const Profile& profile, const Collective& item) {
  return analysis::IsPointToPoint(profile.names[item.name]);
}

}  // namespace planetrace::report::hang
