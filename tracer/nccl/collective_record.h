// Writes the record of one collective, send or receive.
#pragma once

#include <cstdint>
#include <optional>

#include "tracer/nccl/communicator.h"

namespace planetrace::agent {

// Tells the daemon which of CUPTI's kernels to label with an operation.
struct KernelLaunch {
  uint32_t thread_id;  // With 0, no kernel is labelled.
  // The kernel is the first that the thread launched from this time on. With 0 it is the last that
  // the thread launched before the record.
  uint64_t ticks;
};

struct NcclOperation {
  const char* function;  // "AllReduce", "Send" and so on.
  uint64_t communicator_id;
  int rank;
  std::optional<uint64_t> bytes;
  const char* data_type;  // As NCCL names it: "ncclFloat32". May be null.
  std::optional<uint64_t> sequence;
  std::optional<int> peer;
  uint64_t open_number;  // From OpenCollective, or 0 if no end will be reported.
};

void RecordOperation(const Communicator& communicator, const NcclOperation& operation,
                     KernelLaunch launch);

// A daemon that gives out no accounts is from before ends and exact launch ticks, and would show
// the arguments that carry them as stats. So it is sent neither.
void SetDaemonReadsEnds(bool reads);
bool DaemonReadsEnds();

}  // namespace planetrace::agent
