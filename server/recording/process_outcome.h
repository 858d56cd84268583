// Says what became of a process and of a host in a capture, in words that a user can act on.
#pragma once

#include <string>

#include "proto/session.pb.h"
#include "server/agents/agent.h"
#include "server/agents/shared_buffer.h"
#include "server/convert/gpu_events.h"

namespace planetrace {

struct ProcessFacts {
  uint32_t buffer_bytes = 0;
  bool is_latecomer = false;
  bool is_final = false;
  std::string failure;     // Why it could not take part.
  std::string corruption;  // What was wrong in its shared memory.
  bool has_stopped = false;
  bool is_frozen = false;
  Agent::Departure departure = Agent::Departure::kNone;
  bool left_in_window = false;
  uint64_t events = 0;
  uint64_t unspooled = 0;
  std::string spool_error;
  GpuCounts gpu;
};

// Fills in the status, reason, notes and counts. `buffer` is null if the process never had one.
void DescribeOutcome(const ProcessFacts& facts, const SharedBuffer* buffer,
                     const PlaneOutput& output, v1::Process& process);

inline constexpr char kNoProcessesReason[] =
    "no process is connected to this daemon: start the job with `planetrace run -- COMMAND`, as "
    "the same user and with the same PLANETRACE_RUNTIME_DIR. A program shows up once it uses CUDA, "
    "NVTX, Python or the tracing API";

// Sets a finished host's status from its processes'.
void DescribeOutcome(size_t processes_filtered_out, v1::Host& host);

}  // namespace planetrace
