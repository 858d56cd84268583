// Says what keeps a rank from coming, and what to try.
#pragma once

#include <string>
#include <vector>

#include "client/diagnose/findings.h"
#include "client/diagnose/hangs/members.h"

namespace planetrace::report::hang {

struct Explanation {
  RootCause cause = RootCause::kUnknown;
  // How a summary ends, like ", in train.py:12 log_metrics". Ranks with the same are absent alike.
  std::string ending;
  std::vector<std::string> evidence;
  std::string advice;
  std::vector<Cause> causes;
};

Explanation Explain(const Profile& profile, const Job& job, const Standing& standing,
                    const Member& member);

// The frames of a place, for Finding::causes.
Cause CauseAt(const Profile& profile, const Place& place, const char* view, int64_t ps);

// kGpu or kNetwork for a fault of the machine that can stop a job, and else kUnknown.
RootCause CauseOfFault(const FaultTally::Kind& kind);
std::string AdviceOnFault(const Profile& profile, const FaultTally::Kind& kind);

// Adds the first error of a GPU or a link on the hosts of these processes, if there is one, and
// takes it for the cause if none is known.
void AddHardwareFault(const Profile& profile, const std::vector<int>& processes, Finding& finding);

}  // namespace planetrace::report::hang
