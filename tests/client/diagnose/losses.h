#pragma once

#include "client/diagnose/losses/time_findings.h"
#include "tests/client/made_job.h"

namespace planetrace::report {

// The findings on the first job that need no ranks to be compared. `kind` picks some of them.
inline std::vector<Finding> LossesOf(MadeJob& job, absl::string_view kind = "") {
  const std::unique_ptr<Profile> profile = *job.TryScan();
  std::vector<Finding> findings = FindingsOnTime(*profile, profile->jobs[0]);
  std::erase_if(findings, [&](const Finding& one) { return !kind.empty() && one.kind != kind; });
  return findings;
}

}  // namespace planetrace::report
