// Says what became of a host in a capture, in words that a user can act on.
#pragma once

#include "absl/strings/string_view.h"
#include "proto/session.pb.h"

namespace planetrace {

inline constexpr char kNoProcessesReason[] =
    "no process is connected to this daemon: start the job with `planetrace run -- COMMAND`, as "
    "the same user and with the same PLANETRACE_RUNTIME_DIR. A program shows up once it uses CUDA, "
    "NVTX, Python or the tracing API";

// For a capture that wants nothing but samples.
void FailProcessesWithoutSamples(v1::Host& host);

// Sets a finished host's status from its processes'. `hint_if_empty` is added to the reason of one
// that has none.
void DescribeHostOutcome(size_t processes_filtered_out, absl::string_view hint_if_empty,
                         v1::Host& host);

}  // namespace planetrace
