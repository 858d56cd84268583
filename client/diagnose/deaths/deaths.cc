#include "client/diagnose/deaths/deaths.h"

#include <set>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/diagnose/deaths/death_causes.h"
#include "client/diagnose/deaths/death_order.h"
#include "client/diagnose/hangs/hangs.h"
#include "client/diagnose/number_text.h"
#include "client/scan/ranks_text.h"
#include "proto/base/exit_text.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxDeathFindings = 8;
constexpr size_t kMaxTracebackLines = 16;

std::vector<int> SortedRanksOf(const std::vector<const Death*>& deaths) {
  std::set<int> ranks;
  for (const Death* one : deaths) ranks.insert(one->process->rank);
  ranks.erase(kNoRank);
  return {ranks.begin(), ranks.end()};
}

// "ranks 0-2, 5", or "2 processes" if they have no ranks.
std::string NamesOfDead(const std::vector<const Death*>& deaths) {
  const std::vector<int> ranks = SortedRanksOf(deaths);
  return ranks.empty() ? Plural(deaths.size(), "process", "processes") : RanksText(ranks);
}

// The main thread's Python frames at their running lines, or its native ones if it has no others.
std::vector<std::string> LastStackOf(const Profile& profile, const ProcessProfile& process) {
  const SampledStacks& stacks = profile.samples;
  const bool has_python = stacks[process.last_stack].has_python;
  std::vector<std::string> frames;
  for (StackId id = process.last_stack; id != kNoStack; id = stacks[id].caller) {
    const std::string& name = profile.names[stacks[id].name];
    if (stacks[id].is_native) {
      if (!has_python) frames.push_back(name);
      continue;
    }
    const analysis::FrameName frame = analysis::ParseFrameName(name);
    frames.push_back(absl::StrCat(frame.file, ":", stacks[id].line, " ", frame.function));
  }
  absl::c_reverse(frames);
  return frames;
}

void AddPlaceOfDeath(const Profile& profile, const Death& death, Finding& finding) {
  const std::string& traceback = death.record().exit().traceback();
  std::vector<std::string>& evidence = finding.evidence;
  if (!traceback.empty()) {
    const std::vector<std::string> lines = absl::StrSplit(traceback, '\n', absl::SkipEmpty());
    const size_t left_out = lines.size() - std::min(lines.size(), kMaxTracebackLines);
    if (left_out > 0) evidence.emplace_back("The end of its traceback, which session.json has:");
    evidence.insert(evidence.end(), lines.begin() + static_cast<ptrdiff_t>(left_out), lines.end());
  } else if (death.process->last_stack != kNoStack) {
    const int64_t age_ps = std::max<int64_t>(death.time_ps - death.process->last_sample_ps, 0);
    evidence.push_back(absl::StrCat("Its main thread was last seen ", TimeText(ToNs(age_ps)),
                                    " before, in ",
                                    DescribeStack(LastStackOf(profile, *death.process))));
  } else {
    evidence.emplace_back("None of its stacks were recorded.");
  }
  for (const Ending::Fault& fault : death.process->ending->faults_before) {
    const int64_t lead_ps = death.time_ps - fault.time_ps;
    evidence.push_back(
        absl::StrCat(lead_ps > 0 ? TimeText(ToNs(lead_ps)) + " before" : "At about that time",
                     ", its host had a fault: ", fault.text, "."));
  }
}

bool AllRaisedAlike(const std::vector<const Death*>& deaths) {
  return absl::c_all_of(deaths, [&](const Death* one) { return RaisedAlike(*deaths[0], *one); });
}

void AddOtherDeaths(const std::vector<Death>& deaths, const std::vector<const Death*>& first,
                    Finding& finding) {
  if (first.size() > 1 && WasTerminated(*first[0])) {
    finding.evidence.push_back(absl::StrCat("A SIGTERM reached ", NamesOfDead(first),
                                            ", as when a job is cancelled or preempted."));
  } else if (first.size() > 1 && AllRaisedAlike(first)) {
    finding.evidence.push_back(absl::StrCat("The same was raised by ", NamesOfDead(first), "."));
  } else if (first.size() > 1) {
    finding.evidence.push_back(absl::StrCat("The clocks cannot tell which of ", NamesOfDead(first),
                                            " was first: they ended together."));
  }
  const absl::flat_hash_set<const Death*> is_first(first.begin(), first.end());
  std::vector<const Death*> victims;
  for (const Death& one : deaths) {
    if (!is_first.contains(&one) && one.process->role != kWorkerRole) victims.push_back(&one);
  }
  if (victims.empty()) return;
  finding.evidence.push_back(absl::StrCat("It was followed by ", NamesOfDead(victims), ", as ",
                                          victims.size() == 1 ? "a victim" : "victims",
                                          " and not the cause: ", victims[0]->process->label, " ",
                                          ExitText(victims[0]->record()), "."));
}

// Why the rank that it lost may be missing.
void AddLostPeerHints(const Profile& profile, const Job& job, const Death& death,
                      Finding& finding) {
  finding.evidence.emplace_back(
      "It failed over another process, so it is not the cause: look for one that hung, left or "
      "could not be reached.");
  for (const int i : job.members) {
    const ProcessProfile& peer = profile.processes[i];
    if (!peer.ending || HasFailed(peer.ending->record) || peer.ending->time_ps > death.time_ps) {
      continue;
    }
    finding.evidence.push_back(
        absl::StrCat("Before that, ", peer.label, " ", ExitText(peer.ending->record), "."));
    finding.cause = RootCause::kCode;
    finding.advice = "See that all ranks make the same number of steps, as with uneven data.";
    return;
  }
}

// Those that outlive it wait for it for ever, or until they time out.
void AddSurvivors(const Profile& profile, const Job& job, const Death& death, Finding& finding) {
  Wait wait{.awaited = finding.culprits};
  for (const int i : job.members) {
    const ProcessProfile& peer = profile.processes[i];
    if (absl::c_binary_search(finding.culprits, i)) continue;
    finding.peers.push_back(i);
    if (peer.ending || peer.open.empty() ||
        peer.open[0].end_ps - std::max(peer.open[0].start_ps, death.time_ps) < LongCall::kMinPs) {
      continue;
    }
    wait.waiting.push_back(i);
    wait.where = profile.names[peer.open[0].name];
    wait.ns = ToNs(peer.open[0].ps());
  }
  if (wait.waiting.empty()) return;
  finding.evidence.push_back(
      absl::StrCat("It leaves ", NamesOf(profile, wait.waiting), " waiting in ", wait.where, "."));
  finding.waits.push_back(std::move(wait));
}

// `hang` is one that the process was waiting for when it died, or null.
Finding DescribeDeath(const Profile& profile, const Job& job, const std::vector<Death>& deaths,
                      const std::vector<const Death*>& first, const Finding* hang) {
  const Death& death = *first.front();
  const ProcessProfile& process = *death.process;
  const v1::Exit& exit = death.record().exit();
  const std::vector<int> at_fault = {static_cast<int>(&process - profile.processes.data())};
  Finding finding = FindingAbout(profile, at_fault, "died");
  finding.summary =
      absl::StrCat(SubjectOf(profile, at_fault), process.role == kWorkerRole ? ", a worker," : "",
                   " ", ExitText(death.record()));
  const double at_ns = profile.SinceOriginNs(death.time_ps);
  finding.evidence.push_back(absl::StrCat(
      "That was ", TimeText(std::abs(at_ns)), at_ns < 0 ? " before" : " into", " the capture.",
      exit.exception().empty() ? ""
      : exit.time_ns() == 0    ? " It had not ended when the capture did."
                               : " It then " + StatusText(death.record()) + "."));
  AddPlaceOfDeath(profile, death, finding);
  AddOtherDeaths(deaths, first, finding);
  if (!job.uncaptured_ranks.empty()) {
    finding.evidence.push_back(absl::StrCat("Nobody captured ", UncapturedRanksText(job),
                                            ", where the trouble may have begun."));
  }

  // A lost connection, a SIGTERM and a plain exit code are also what a peer's death causes. They
  // point at this rank only if all the others are known to have outlived it.
  const bool may_follow_unseen_rank =
      first.size() == 1 && !job.is_whole && process.role == kRankRole &&
      (death.manner == Manner::kUnclear || death.manner == Manner::kConsequence);
  ExplainDeath(profile, process, death.waited_for_peers || may_follow_unseen_rank, finding);
  finding.when = {death.earliest_ps, std::max(deaths.back().time_ps, death.earliest_ps + 1000)};
  finding.cost = 1;
  finding.culprits.clear();

  // Ranks that are killed together were ended from outside, as by a scheduler.
  const bool is_every_ranks =
      first.size() > 1 && first.size() >= job.members.size() && AllRaisedAlike(first);
  const bool is_at_fault = hang == nullptr && !death.waited_for_peers && !is_every_ranks &&
                           !may_follow_unseen_rank &&
                           (first.size() == 1 || death.manner == Manner::kOwnFailure);
  finding.ranks = is_at_fault ? SortedRanksOf(first) : std::vector<int>();
  if (is_at_fault) {
    for (const Death* one : first) {
      finding.culprits.push_back(static_cast<int>(one->process - profile.processes.data()));
    }
    std::ranges::sort(finding.culprits);
    AddSurvivors(profile, job, death, finding);
    return finding;
  }
  if (hang != nullptr) {
    finding.summary = absl::StrCat(
        hang->kind == "mismatch" ? "The ranks' calls differed" : "The job hung", ", and then ",
        process.label, " on ", finding.host, " ", ExitText(death.record()));
    finding.evidence.insert(finding.evidence.begin(), absl::StrCat(hang->summary, "."));
    finding.cause = hang->cause;
    finding.advice = hang->advice;
  } else if (death.waited_for_peers) {
    AddLostPeerHints(profile, job, death, finding);
    finding.summary = absl::StrCat("A wait for another process failed: ", process.label, " on ",
                                   finding.host, " ", ExitText(death.record()));
  } else if (is_every_ranks) {
    finding.summary = "Every rank " + ExitText(death.record());
  } else if (first.size() == 1) {
    finding.summary =
        absl::StrCat("A rank that is not in this report may have gone first: ", process.label,
                     " on ", finding.host, " ", ExitText(death.record()));
  } else {
    finding.summary =
        absl::StrCat("The job lost ", NamesOfDead(first),
                     " at once, so no one rank is at fault: the first ", ExitText(death.record()));
  }
  finding.process.clear();
  finding.rank = kNoRank;
  return finding;
}

// Hangs are judged as they stood at the first death, so any that is found began before it. A
// watchdog or a person then ends whichever rank comes first.
const Finding* HangBefore(const Profile& profile, const Job& job, const Death& death,
                          const std::vector<Finding>& findings) {
  const v1::Exit& exit = death.record().exit();
  const bool looks_own =
      exit.out_of_memory() || (!exit.exception().empty() && !death.waited_for_peers);
  const int index = static_cast<int>(death.process - profile.processes.data());
  const Finding* found = nullptr;
  for (const Finding& hang : findings) {
    if (hang.job != job.name || !IsAboutHang(hang)) continue;
    if (absl::c_linear_search(hang.culprits, index) && death.manner != Manner::kConsequence) {
      return nullptr;
    }
    // A job may have a timeout of its own. But where a stall blames nobody, any other failure of a
    // rank that waits, such as its GPU's, is the better clue.
    const bool is_victim = absl::c_binary_search(hang.peers, index) &&
                           (!hang.culprits.empty() || RaisedTimeout(death));
    if (found == nullptr && (!looks_own || is_victim)) found = &hang;
  }
  return found;
}

// Whether a job of that size has since begun with the same rank on the same host.
bool WasRunAgain(const Profile& profile, const Job& job, const Death& death) {
  return absl::c_any_of(profile.processes, [&](const ProcessProfile& other) {
    return other.host == death.process->host && other.rank == death.process->rank &&
           other.role == death.process->role && other.seen.end_ps > 0 &&
           other.seen.start_ps > death.time_ps &&
           profile.jobs[other.job].world_size == job.world_size && job.world_size > 0;
  });
}

}  // namespace

void PutDeathsFirst(const Profile& profile, std::vector<Finding>& findings,
                    std::vector<std::string>& notes) {
  std::vector<Finding> died;
  size_t cancelled = 0;
  for (const Job& job : profile.jobs) {
    const std::vector<Death> deaths = DeathsIn(profile, job);
    if (deaths.empty()) continue;
    const std::vector<const Death*> first = FirstToGo(deaths);
    if (WasInterrupted(first.front()->record().exit())) continue;
    const Finding* hang = HangBefore(profile, job, *first.front(), findings);
    // Whoever cancels a job and starts it again wants to hear of the new run.
    if (hang == nullptr && absl::c_all_of(deaths, WasTerminated) &&
        WasRunAgain(profile, job, *first.front())) {
      ++cancelled;
      std::erase_if(findings, [&](const Finding& other) { return other.job == job.name; });
      continue;
    }
    const Finding& finding = died.emplace_back(DescribeDeath(profile, job, deaths, first, hang));
    // That the others waited while it failed says nothing more.
    std::erase_if(findings, [&](const Finding& other) {
      return !finding.culprits.empty() && other.job == job.name &&
             (other.kind == "absent" || other.kind == "stalled");
    });
  }
  if (cancelled > 0) {
    notes.push_back(
        absl::StrCat(Plural(cancelled, "earlier run was", "earlier runs were"),
                     " ended by SIGTERM and started again. Findings are of later runs."));
  }
  // The latest first, since the earlier ones may have been mended by now.
  std::ranges::stable_sort(died, std::greater(),
                           [](const Finding& one) { return one.when.start_ps; });
  died.resize(std::min(died.size(), kMaxDeathFindings));
  findings.insert(findings.begin(), died.begin(), died.end());
}

}  // namespace planetrace::report
