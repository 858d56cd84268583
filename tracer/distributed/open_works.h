// The collectives, sends and receives that gloo has been given and has not finished, each under the
// address of its c10d::Work, and their records.
//
// They are followed between captures too, so that a capture of a job that hangs already shows what
// it hangs in. The start of a work is written at most once in each recording: by the thread that
// issues it, or by the tracer's thread if it was open when recording began. Nothing here waits.
#pragma once

#include <cstdint>
#include <optional>

#include "tracer/abi/gpu_records.h"
#include "tracer/distributed/groups.h"
#include "tracer/distributed/payload.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

struct GlooOperation {
  const char* name;  // "all_reduce", "send" and so on.
  bool is_transfer;  // A send or a receive.
  TorchGroupHandle group;
  uint64_t sequence;  // 0 if it has none.
  Payload payload;
  std::optional<int> peer;  // A rank in the group.
  int tag;                  // Of a transfer.
  int64_t issued_ns;        // On CLOCK_MONOTONIC.
};

// With the GIL, before the first work. False if there is no memory.
bool PrepareToFollowWorks();

// On the thread that issues it.
void OpenWork(const void* work, const GlooOperation& operation);
// On any thread. It does nothing for a work that is not open.
void CloseWork(const void* work, abi::CollectiveEnd end);

// For the tracer's thread.
void StartRecordingWorks();
void StopRecordingWorks();

void ForgetWorksAfterFork();

}  // namespace planetrace::agent

#pragma GCC visibility pop
