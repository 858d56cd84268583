// Splits the time in which GPUs idled by what their hosts did then.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "client/diagnose/causes.h"

namespace planetrace::report {

struct IdlePart {
  std::optional<HostWork> work;  // Empty for the time that nothing explains.
  double ns = 0;                 // On the average GPU.
  double share = 0;              // Of the idle time.
  // The function, operator or call with the most of it. Its time is on the average GPU too.
  std::optional<Cause> place;
};

// The parts add up to the idle time of SplitWorkingGpuTime. The longest comes first.
std::vector<IdlePart> SplitIdleTime(const Profile& profile,
                                    std::span<const ProcessProfile> processes);

// What the host does, as in "loads batches".
const char* PhraseFor(std::optional<HostWork> work);

}  // namespace planetrace::report
