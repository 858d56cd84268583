#include "client/diagnose/diagnosis.h"

#include "client/diagnose/deaths.h"
#include "client/diagnose/hangs.h"
#include "client/diagnose/slow_calls.h"
#include "client/diagnose/time_findings.h"

namespace planetrace::report {

Diagnosis Diagnose(const Profile& profile, Checks checks) {
  Diagnosis diagnosis{.stragglers = FindStragglers(profile)};
  std::vector<Finding>& findings = diagnosis.findings;
  const auto add = [&](const std::vector<Finding>& more) {
    findings.insert(findings.end(), more.begin(), more.end());
  };
  for (const Job& job : profile.jobs) add(FindingsOnHangs(profile, job));
  add(FindingsOnRanks(profile, diagnosis.stragglers));
  if (checks == Checks::kOfRanks) {
    diagnosis.verdict = VerdictOnRanks(profile, diagnosis.stragglers);
    return diagnosis;
  }
  diagnosis.verdict = VerdictOnAll(profile, diagnosis.stragglers);
  for (const Job& job : profile.jobs) {
    add(FindingsOnTime(profile, job));
    add(FindingsOnSlowCalls(profile, job));
  }
  PutDeathsFirst(profile, findings);
  return diagnosis;
}

}  // namespace planetrace::report
