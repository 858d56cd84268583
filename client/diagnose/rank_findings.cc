#include <set>

#include "absl/strings/str_cat.h"
#include "client/diagnose/explain.h"
#include "client/diagnose/hangs.h"
#include "client/diagnose/number_text.h"
#include "client/diagnose/stragglers.h"
#include "client/scan/jobs.h"
#include "proto/base/units.h"

namespace planetrace::report {
namespace {

constexpr size_t kMaxRankFindings = 8;

Finding DescribeStraggler(const Profile& profile, const Stragglers& all, const Lateness& late) {
  const bool by_steps = all.method == Stragglers::Method::kSteps;
  Finding finding = FindingAbout(profile, {late.process}, "straggler");
  finding.summary =
      absl::StrCat(SubjectOf(profile, {late.process}),
                   by_steps ? " works longer than the others" : " holds up the others");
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
  std::vector<int> peers;
  for (const Lateness& entry : all.processes) {
    if (!entry.is_straggler) peers.push_back(entry.process);
  }
  ExplainSlowRank(profile, late.process, peers, ToNs(late.late.ps()), finding);
  finding.peers = peers;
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

}  // namespace

std::vector<Finding> FindingsOnRanks(const Profile& profile,
                                     const std::vector<Stragglers>& stragglers) {
  std::vector<Finding> findings;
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
