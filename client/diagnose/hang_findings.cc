#include <set>

#include "absl/strings/str_cat.h"
#include "client/diagnose/explain.h"
#include "client/diagnose/hangs.h"
#include "client/diagnose/number_text.h"
#include "client/scan/jobs.h"

namespace planetrace::report {

std::vector<Finding> FindingsOnHangs(const Profile& profile, const Job& job) {
  std::vector<Finding> findings;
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
      if (named.size() == 8 || !named.insert(i).second) continue;
      Finding finding = FindingAbout(profile, {i}, "absent");
      finding.summary = SubjectOf(profile, {i}) + " is elsewhere while the others wait";
      finding.evidence = evidence;
      ExplainSlowRank(profile, i, hang.stuck, hang.ns, finding);
      findings.push_back(std::move(finding));
    }
  }
  return findings;
}

}  // namespace planetrace::report
