#pragma once

#include <vector>

#include "client/watch/incident_detector.h"

namespace planetrace {

// The processes of the daemons' answers, with their jobs named alike on all hosts. Each daemon's
// present counts as `now_ns`, which is right to within the time that the answers took.
std::vector<WatchedProcess> WatchedProcessesOf(std::vector<v1::ListProcessesResponse> answers,
                                               int64_t now_ns);

}  // namespace planetrace
