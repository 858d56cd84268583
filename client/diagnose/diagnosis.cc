#include "client/diagnose/diagnosis.h"

#include <cmath>
#include <functional>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/diagnose/deaths/deaths.h"
#include "client/diagnose/hangs/hangs.h"
#include "client/diagnose/losses/slow_calls.h"
#include "client/diagnose/losses/time_findings.h"
#include "client/diagnose/slow_job/slow_job.h"
#include "client/scan/ranks_text.h"

namespace planetrace::report {
namespace {

constexpr int kMaxFindingsOfAKind = 8;  // One input can hold very many jobs.

bool HasKind(const std::vector<Finding>& findings, absl::string_view kind) {
  return std::ranges::any_of(findings,
                             [&](const Finding& finding) { return finding.kind == kind; });
}

// These say where time goes, and any other fault shows in them too.
bool IsSymptom(const Finding& finding) {
  return finding.kind == "exposed_communication" || finding.kind == "gpu_idle";
}

bool IsAboutRanks(const Finding& finding) {
  return !finding.process.empty() || finding.kind == "uneven_stages" ||
         finding.kind == "uneven_work";
}

// Another tool's trace has compilations, but its steps do not say how much of them those took.
bool IsMostlyCompiling(const Profile& profile, const Finding& finding) {
  if (finding.kind != "slow_steps" || finding.culprits.empty()) return false;
  int64_t ps = 0;
  for (const Compilation& compilation : profile.processes[finding.culprits[0]].signs.compilations) {
    ps += finding.when.OverlapPs(compilation.start_ps, compilation.end_ps);
  }
  return 3 * ps > finding.when.ps();
}

// Joins one job's findings from the replay with its other losses, so that no fault is told twice.
std::vector<Finding> Merge(const Profile& profile, std::vector<Finding> findings,
                           std::vector<Finding> losses) {
  if (HasKind(losses, "recompilation")) {
    std::erase_if(findings, [&](const Finding& finding) {
      return finding.ranks.empty() &&
             (finding.cause == RootCause::kCompile || IsMostlyCompiling(profile, finding));
    });
  }
  findings.insert(findings.end(), losses.begin(), losses.end());
  // A symptom comes after any fault that accounts for a fair part of it.
  for (Finding& symptom : findings) {
    if (!IsSymptom(symptom)) continue;
    const double own_cost = symptom.cost;
    for (const Finding& fault : findings) {
      if (IsSymptom(fault) || !fault.speedup || 8 * fault.cost < own_cost) continue;
      symptom.cost = std::min(symptom.cost, std::nextafter(fault.cost, 0));
    }
  }
  return findings;
}

// Waiting for a rank of which nothing is known looks just like a slow network.
void DoubtCommunication(const Profile& profile, const Job& job, std::vector<Finding>& losses) {
  std::vector<int> silent = job.members;
  std::erase_if(silent, [&](int i) { return profile.processes[i].seen.end_ps > 0; });
  if (silent.empty() && job.uncaptured_ranks.empty()) return;
  const std::string unseen = silent.empty() ? UncapturedRanksText(job) : NamesOf(profile, silent);
  for (Finding& finding : losses) {
    if (finding.kind != "exposed_communication") continue;
    absl::StrAppend(&finding.summary, ", perhaps waiting for ", unseen);
    finding.evidence.push_back("There is no data of " + unseen +
                               ", so waits cannot be told from transfers.");
    finding.cause = RootCause::kUnknown;
    finding.speedup.reset();
    finding.advice = "Look again with every host of the job, before you suspect the network.";
  }
}

void MarkStragglers(const std::vector<Finding>& findings, Stragglers& stragglers) {
  absl::flat_hash_set<int> at_fault;
  for (const Finding& finding : findings) {
    if (!finding.process.empty()) at_fault.insert(finding.culprits.begin(), finding.culprits.end());
  }
  for (Lateness& entry : stragglers.processes)
    entry.is_straggler = at_fault.contains(entry.process);
  std::ranges::stable_sort(stragglers.processes, std::greater(), &Lateness::is_straggler);
}

void Append(std::vector<Finding> more, std::vector<Finding>& findings) {
  std::ranges::move(more, std::back_inserter(findings));
}

}  // namespace

bool IsStop(const Finding& finding) { return finding.kind == "died" || IsAboutHang(finding); }

std::vector<Finding> FindStops(const Profile& profile) {
  std::vector<Finding> stops;
  for (const Job& job : profile.jobs) Append(FindingsOnHangs(profile, job), stops);
  std::vector<std::string> unused_notes;
  PutDeathsFirst(profile, stops, unused_notes);
  return stops;
}

Diagnosis Diagnose(const Profile& profile, Checks checks) {
  Diagnosis diagnosis;
  std::vector<Finding> costed;
  std::vector<SlowJob> replays;
  for (const Job& job : profile.jobs) {
    Append(FindingsOnHangs(profile, job, &diagnosis.notes), diagnosis.findings);
    std::vector<Finding> losses;
    if (checks == Checks::kAll) {
      losses = FindingsOnTime(profile, job);
      Append(FindingsOnSlowCalls(profile, job), losses);
    }
    SlowJob& replay = replays.emplace_back(ReplayJob(profile, job, losses));
    DoubtCommunication(profile, job, losses);
    MarkStragglers(replay.findings,
                   diagnosis.stragglers.emplace_back(MeasureLateness(profile, job)));
    if (checks == Checks::kOfRanks) std::erase_if(replay.findings, std::not_fn(IsAboutRanks));
    Append(Merge(profile, std::move(replay.findings), std::move(losses)), costed);
    std::ranges::move(replay.notes, std::back_inserter(diagnosis.notes));
  }
  std::ranges::stable_sort(costed, std::greater(), &Finding::cost);
  std::map<std::string, int> counts;
  for (Finding& finding : costed) {
    if (++counts[finding.kind] <= kMaxFindingsOfAKind)
      diagnosis.findings.push_back(std::move(finding));
  }
  for (const auto& [kind, count] : counts) {
    if (count <= kMaxFindingsOfAKind) continue;
    diagnosis.notes.push_back(absl::StrCat("Only the costliest ", kMaxFindingsOfAKind, " of ",
                                           count, " findings of the kind ", kind, " are shown."));
  }
  if (counts["straggler"] > kMaxFindingsOfAKind) {
    diagnosis.findings.push_back({.kind = "more_stragglers",
                                  .summary = "More ranks hold up their jobs",
                                  .advice = "--view stragglers lists them all."});
  }
  if (checks == Checks::kAll) PutDeathsFirst(profile, diagnosis.findings, diagnosis.notes);
  diagnosis.verdict = checks == Checks::kAll
                          ? VerdictOnAll(profile, diagnosis.stragglers, replays)
                          : VerdictOnRanks(profile, diagnosis.stragglers, replays);
  return diagnosis;
}

}  // namespace planetrace::report
