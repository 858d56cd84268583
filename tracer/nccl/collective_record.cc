#include "tracer/nccl/collective_record.h"

#include <algorithm>
#include <bit>

#include "tracer/abi/gpu_records.h"
#include "tracer/agent/events.h"

namespace planetrace::agent {
namespace {

std::atomic<bool> daemon_reads_ends;

}  // namespace

void RecordOperation(const Communicator& communicator, const NcclOperation& operation,
                     KernelLaunch launch) {
  planetrace_arg args[10];
  size_t count = 0;
  if (operation.open_number != 0) {
    args[count++] = UintArg(abi::kRangeIdKey, abi::kCollectiveRangeBit | operation.open_number);
  }
  args[count++] = UintArg("comm_id", operation.communicator_id);
  args[count++] = TextArg("collective", operation.function);
  args[count++] = IntArg("comm_rank", operation.rank);
  if (operation.bytes) args[count++] = UintArg("collective_bytes", *operation.bytes);
  if (operation.peer) args[count++] = IntArg("peer", *operation.peer);
  if (operation.sequence) args[count++] = UintArg("collective_seq", *operation.sequence);
  if (communicator.ranks > 0) args[count++] = IntArg("comm_size", communicator.ranks);
  if (communicator.name[0] != '\0') args[count++] = TextArg("comm_name", communicator.name);

  abi::CollectiveLaunch record_id{.thread_id = launch.thread_id};
  if (launch.ticks != 0) {
    if (daemon_reads_ends) args[count++] = UintArg(abi::kLaunchTicksKey, launch.ticks);
    const uint64_t lead = ((Ticks() - launch.ticks) >> abi::kLeadShift) + 1;
    record_id.lead = static_cast<uint32_t>(std::min<uint64_t>(lead, UINT32_MAX));
  }
  Emit(abi::RecordType::kCollective, Track::kScopes, Name::Interned(operation.function),
       std::bit_cast<uint64_t>(record_id), {args, count});
}

void SetDaemonReadsEnds(bool reads) { daemon_reads_ends = reads; }

bool DaemonReadsEnds() { return daemon_reads_ends; }

}  // namespace planetrace::agent
