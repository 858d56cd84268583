#include "tracer/nccl/collective_record.h"

#include <algorithm>
#include <bit>

#include "tracer/abi/gpu_records.h"
#include "tracer/agent/events.h"

namespace planetrace::agent {
namespace {

std::atomic<bool> daemon_reads_ends;

// Spells NCCL's name for a type as PyTorch does, so "ncclBfloat16" becomes "bfloat16". Empty for
// one that NCCL has no name for.
std::string_view NameOfNcclType(const char* data_type, std::span<char> buffer) {
  constexpr std::string_view kPrefix = "nccl";
  std::string_view name = data_type != nullptr ? data_type : "";
  if (name == "ncclFloat8e4m3") return "float8_e4m3fn";
  if (name == "ncclFloat8e5m2") return "float8_e5m2";
  if (!name.starts_with(kPrefix) || name.size() > buffer.size()) return {};
  name.remove_prefix(kPrefix.size());
  const auto lower = [](char letter) {
    return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  };
  return {buffer.data(), std::ranges::transform(name, buffer.data(), lower).out};
}

}  // namespace

void RecordOperation(const Communicator& communicator, const NcclOperation& operation,
                     KernelLaunch launch) {
  planetrace_arg args[13];
  size_t count = 0;
  if (operation.open_number != 0) {
    args[count++] = UintArg(abi::kRangeIdKey, abi::kCollectiveRangeBit | operation.open_number);
  }
  args[count++] = UintArg("comm_id", operation.communicator_id);
  args[count++] = TextArg("collective", operation.function);
  args[count++] = IntArg("comm_rank", operation.rank);
  if (operation.bytes) args[count++] = UintArg("collective_bytes", *operation.bytes);
  char buffer[32];
  const std::string_view type = NameOfNcclType(operation.data_type, buffer);
  if (!type.empty()) args[count++] = TextArg("dtype", type);
  if (operation.peer) args[count++] = IntArg("peer", *operation.peer);
  if (operation.sequence) args[count++] = UintArg("collective_seq", *operation.sequence);
  if (communicator.ranks > 0) args[count++] = IntArg("comm_size", communicator.ranks);
  if (communicator.name[0] != '\0') args[count++] = TextArg("comm_name", communicator.name);
  if (const TorchGroup* group = communicator.torch_group.Get()) {
    count = group->AppendNameAndMembers(args + count) - args;
  }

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
