#pragma once

#include <string>

#include "proto/profiler.pb.h"

namespace planetrace {

// Prometheus's text for each job of `listing` that makes steps on this host.
std::string JobMetricsText(const v1::ListProcessesResponse& listing);

}  // namespace planetrace
