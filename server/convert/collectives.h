// Converts the records of collectives, sends and receives.
//
// One from NCCL's plugin is a row on its thread's NCCL line, from when NCCL queued it until it
// ended, or with no duration if the plugin will not hear of its end. It may also label the kernel
// that runs it. One from torch.distributed's gloo is a row on the collectives line of the thread
// that issued it, from then until it ended.
#pragma once

#include "server/convert/host_events.h"

namespace planetrace {

// `history` is null while nobody wants kernels.
void AddCollective(const abi::RecordHead& head, WideRecord& record, HostEvents::Thread& thread,
                   HostEvents& host, ScopeHistory* history, const PlaneOutput& output);

// What a kRangeEnd says. That of a collective may say more than its time.
HostEvents::RangeEnd ReadRangeEnd(const abi::RecordHead& head, uint64_t id, int64_t time_ns);

}  // namespace planetrace
