// What a report may say when it has no finding, and what that rests on.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/slow_job/slow_job.h"
#include "client/diagnose/stragglers.h"
#include "proto/scan/profile.h"

namespace planetrace::report {

struct Verdict {
  std::string without_findings;  // What to say if there are none. Empty if the view has none.
  std::vector<std::string> checked;
  std::vector<std::string> not_checked;  // Each says why.
};

// `stragglers` and `replays` have an entry for each job.
Verdict VerdictOnRanks(const Profile& profile, const std::vector<Stragglers>& stragglers,
                       const std::vector<SlowJob>& replays);
Verdict VerdictOnAll(const Profile& profile, const std::vector<Stragglers>& stragglers,
                     const std::vector<SlowJob>& replays);

}  // namespace planetrace::report
