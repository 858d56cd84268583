// Findings are the conclusions that a report draws from a profile, each with its evidence.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/stragglers.h"
#include "client/scan/profile.h"

namespace planetrace::report {

struct Finding {
  std::string kind;
  std::string summary;
  std::vector<std::string> evidence;
  std::string job;  // Empty if it is about no one job.
  // Of a finding about one process.
  std::string process;
  std::string host;
  int rank = kNoRank;
  int pid = 0;
  std::vector<Cause> causes;
  std::vector<int> ranks;  // Those at fault, and never a victim.
};

// One that puts the fault on `process`, and how its summary names that.
Finding FindingAbout(const Profile& profile, const ProcessProfile& process, const char* kind);
std::string SubjectOf(const Finding& finding);

// Processes that are late, and processes that never came to a collective that the rest are in.
std::vector<Finding> FindingsOnRanks(const Profile& profile,
                                     const std::vector<Stragglers>& stragglers);

// Where time is lost in each job as a whole, costliest first.
std::vector<Finding> FindingsOnTime(const Profile& profile);

}  // namespace planetrace::report
