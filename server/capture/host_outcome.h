// Says what became of a host in a capture, in words that a user can act on.
#pragma once

#include <string>

#include "proto/session.pb.h"

namespace planetrace {

inline constexpr char kNoProcessesReason[] =
    "no process is connected to this daemon: start the job with `planetrace run -- COMMAND`, as "
    "the same user and with the same PLANETRACE_RUNTIME_DIR. A program shows up once it uses CUDA, "
    "NVTX, Python or the tracing API";

// One that is complete, and has no process yet.
v1::Host NewHostReport(const std::string& name, const std::string& pod);

// For a capture that wants nothing but samples.
void FailProcessesWithoutSamples(v1::Host& host);

// Sets a finished host's status from its processes'.
void DescribeHostOutcome(size_t processes_filtered_out, v1::Host& host);

}  // namespace planetrace
