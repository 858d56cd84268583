#include <set>

#include "absl/strings/str_cat.h"
#include "client/diagnose/findings.h"
#include "client/diagnose/hangs.h"
#include "client/diagnose/number_text.h"
#include "client/scan/jobs.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxRankFindings = 8;

std::string DescribeCause(const Cause& cause) {
  const char* subject = cause.view == "kernels"   ? "Its GPU spends "
                        : cause.view == "workers" ? "Its workers spend "
                        : cause.view == "gil"     ? "It waits for the GIL for "
                                                  : "It spends ";
  return absl::StrCat(subject, cause.is_sampled ? "about " : "", TimeText(cause.own_ns),
                      ", against the others' ", TimeText(cause.peers_ns),
                      cause.view == "gil" ? ", while another thread is in " : ", in ",
                      cause.stack.empty() ? cause.name : DescribeStack(cause.stack));
}

void AddCauses(const ProcessProfile& process, std::vector<Cause> causes, Finding& finding) {
  if (causes.empty()) {
    const char* reason = process.code_times.empty() ? " None of its stacks were recorded."
                         : process.code_is_sampled  ? " A longer capture has more samples to go by."
                                                    : "";
    finding.evidence.push_back(
        absl::StrCat("No one function, scope or kernel explains it.", reason));
  } else {
    absl::StrAppend(&finding.summary,
                    causes[0].view == "gil" ? ", as its GIL is held in " : ", in ",
                    ShortFrameName(causes[0].name));
  }
  for (const Cause& cause : causes) finding.evidence.push_back(DescribeCause(cause));
  finding.causes = std::move(causes);
}

Finding DescribeStraggler(const Profile& profile, const Stragglers& all, const Lateness& late) {
  const bool by_steps = all.method == Stragglers::Method::kSteps;
  Finding finding = FindingAbout(profile, profile.processes[late.process], "straggler");
  finding.summary = absl::StrCat(
      SubjectOf(finding), by_steps ? " works longer than the others" : " holds up the others");
  const Durations& gaps = late.gaps_when_last;
  if (gaps.count() > 0) {
    finding.evidence.push_back(absl::StrCat(
        by_steps ? "It works longest in " : "It arrives last at ", FormatCount(gaps.count()),
        " of ", Plural(late.compared, by_steps ? "step" : "collective"), ", by ",
        TimeText(gaps.mean_ns()), " on average and ", TimeText(gaps.max_ns()), " at most."));
  }
  finding.evidence.push_back(absl::StrCat("It is behind for ", TimeText(ToNs(late.late.ps())), ", ",
                                          PercentText(ToNs(late.late.ps()) / ToNs(all.span_ps)),
                                          " of the time compared."));
  AddCauses(profile.processes[late.process], late.causes, finding);
  if (by_steps) return finding;

  const Lateness& victim =
      *std::max_element(all.processes.begin(), all.processes.end(),
                        [](auto& a, auto& b) { return a.waiting.ps() < b.waiting.ps(); });
  if (!victim.is_straggler) {
    finding.evidence.push_back(absl::StrCat(
        "The longest wait, ", TimeText(ToNs(victim.waiting.ps())), ", falls on ",
        profile.processes[victim.process].label, ", which is a victim and not the cause."));
  }
  if (late.clock_bound_ps == kUnknownBound) {
    finding.evidence.emplace_back(
        "No clock bound is known, so only gaps that also show as longer waits are counted.");
  } else if (late.clock_bound_ps > 0) {
    finding.evidence.push_back(absl::StrCat("Gaps within the clock bound of ",
                                            TimeText(ToNs(late.clock_bound_ps)), " are left out."));
  }
  return finding;
}

void AddHangs(const Profile& profile, const Job& job, std::vector<Finding>& findings) {
  std::set<int> named;
  for (const Hang& hang : FindHangs(profile, job)) {
    std::vector<std::string> evidence = {
        absl::StrCat("When the capture ends, ", Plural(hang.stuck.size(), "rank has", "ranks have"),
                     " been for ", TimeText(hang.ns), " in ", hang.place)};
    if (!job.uncaptured_ranks.empty()) {
      evidence.push_back(absl::StrCat("They may be waiting for ", UncapturedRanksText(job),
                                      ", which nobody captured."));
    }
    if (hang.absent.empty()) {
      findings.push_back({"stalled",
                          absl::StrCat("Every captured rank", job.label.empty() ? "" : " of ",
                                       job.label, " waits in a collective"),
                          evidence, job.name});
    }
    for (const int i : hang.absent) {
      if (named.size() == kMaxRankFindings || !named.insert(i).second) continue;
      Finding finding = FindingAbout(profile, profile.processes[i], "absent");
      finding.summary = SubjectOf(finding) + " is elsewhere while the others wait";
      finding.evidence = evidence;
      AddCauses(profile.processes[i], FindCauses(profile, i, hang.stuck, hang.ns), finding);
      findings.push_back(std::move(finding));
    }
  }
}

}  // namespace

Finding FindingAbout(const Profile& profile, const ProcessProfile& process, const char* kind) {
  return {.kind = kind,
          .job = profile.jobs[process.job].name,
          .process = process.label,
          .host = profile.hosts[process.host].name,
          .rank = process.rank,
          .pid = process.pid,
          .ranks = process.rank == kNoRank ? std::vector<int>() : std::vector{process.rank}};
}

std::string SubjectOf(const Finding& finding) {
  if (finding.rank == kNoRank) return finding.process;
  return absl::StrCat("R", finding.process.substr(1), " on ", finding.host);  // "rank 3 of job 2".
}

std::vector<Finding> FindingsOnRanks(const Profile& profile,
                                     const std::vector<Stragglers>& stragglers) {
  std::vector<Finding> findings;
  for (const Job& job : profile.jobs) AddHangs(profile, job, findings);
  size_t count = 0;
  for (const Stragglers& job : stragglers) {
    for (const Lateness& entry : job.processes) {
      if (entry.is_straggler && ++count <= kMaxRankFindings) {
        findings.push_back(DescribeStraggler(profile, job, entry));
      }
    }
  }
  if (count > kMaxRankFindings) {
    findings.push_back({"more_stragglers",
                        absl::StrCat("In all, ", count, " processes are late"),
                        {"--view stragglers lists them."}});
  }
  return findings;
}

}  // namespace planetrace::report
