#include "tracer/nccl/operations.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "tracer/abi/gpu_records.h"
#include "tracer/agent/events.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

// NCCL only passes handles back, so they are numbers. Those of calls count up from kFirstCall.
enum NcclHandle : uintptr_t {
  kOtherEvent = 1,
  kGroupEvent,
  kCallInGraph,
  kRecordedCall,
  kFirstCall
};

// Where a v5 operation was called.
struct Origin {
  std::atomic<uint32_t> thread_id;
  std::atomic<uint64_t> ticks;
};
Origin origins[4096];
std::atomic<uintptr_t> origins_used;

// A kernel launch: the first that a thread made from `ticks` on, or with no `ticks` its last so
// far.
struct Claim {
  uint32_t thread_id;  // 0 claims nothing.
  uint64_t ticks;
};

// The Group that this thread is reporting.
struct Plan {
  uint64_t launch_ticks;  // From KernelLaunch, which comes just before it.
  bool is_claimed;
  // Whether its sends and receives make an all-to-all shows only at its end. Until then the first
  // of them waits here, so that it does not claim the kernel too soon.
  const Communicator* communicator;
  uint64_t communicator_id;
  Claim claim;
  int rank;
  int first_peer;
  uint64_t first_bytes;
  bool first_is_send;
  bool sends_to_itself;
  uint64_t send_peers, receive_peers;  // A bit for each, modulo 64.
  uint64_t bytes_sent;
};
__thread Plan nccl_plan __attribute__((tls_model("initial-exec")));

struct Operation {
  const char* function;
  uint64_t communicator_id;
  int rank;
  const uint64_t* bytes;  // Each of these three is null if it is unknown or does not apply.
  const uint64_t* sequence;
  const int* peer;
};

// "ncclBfloat16" has 2 bytes, and "ncclFloat8e4m3" 1. NCCL calls ncclUint8 "Unknown".
uint64_t BytesOfType(const char* data_type) {
  if (data_type == nullptr) return 0;
  return std::max(strtoul(data_type + strcspn(data_type, "0123456789"), nullptr, 10) / 8, 1UL);
}

void RecordOperation(const Communicator& communicator, const Operation& operation, Claim claim) {
  planetrace_arg args[9] = {UintArg("comm_id", operation.communicator_id),
                            TextArg("collective", operation.function),
                            IntArg("comm_rank", operation.rank)};
  size_t count = 3;
  if (operation.bytes) args[count++] = UintArg("collective_bytes", *operation.bytes);
  if (operation.peer) args[count++] = IntArg("peer", *operation.peer);
  if (operation.sequence) args[count++] = UintArg("collective_seq", *operation.sequence);
  if (communicator.ranks > 0) args[count++] = IntArg("comm_size", communicator.ranks);
  if (communicator.name[0] != '\0') args[count++] = TextArg("comm_name", communicator.name);
  if (claim.ticks != 0) args[count++] = UintArg(abi::kLaunchTicksKey, claim.ticks);
  const uint64_t lead = claim.ticks == 0 ? 0 : ((Ticks() - claim.ticks) >> abi::kLeadShift) + 1;
  const abi::CollectiveLaunch launch{claim.thread_id,
                                     static_cast<uint32_t>(std::min<uint64_t>(lead, UINT32_MAX))};
  Emit(abi::RecordType::kCollective, Track::kScopes, Name::Interned(operation.function),
       std::bit_cast<uint64_t>(launch), {args, count});
}

Claim ClaimKernel(int version, uintptr_t call) {
  if (std::exchange(nccl_plan.is_claimed, true) || call == kCallInGraph) return {};
  const uint32_t thread_id = ThreadId();
  if (version < 5) return {thread_id, 0};
  // A non-blocking communicator launches, and then reports, on a thread of its own.
  if (nccl_plan.launch_ticks != 0) return {thread_id, nccl_plan.launch_ticks};
  if (call < kFirstCall || origins_used - (call - kFirstCall) > std::size(origins)) return {};
  const Origin& origin = origins[(call - kFirstCall) % std::size(origins)];
  return {origin.thread_id, origin.ticks};
}

// A collective in a CUDA graph does not advance the count, so each replay has the number of the
// next ordinary one. Before v5 nothing tells the two apart, and the number goes to whichever is
// first.
bool IsNewSequence(Communicator& communicator, std::string_view function, uint64_t sequence) {
  constexpr std::string_view kFunctions[] = {"Broadcast", "Reduce", "AllGather", "ReduceScatter",
                                             "AllReduce"};
  const size_t index = std::ranges::find(kFunctions, function) - std::begin(kFunctions);
  return index == std::size(kFunctions) ||
         std::atomic_ref(communicator.next_sequence[index]).exchange(sequence + 1) != sequence + 1;
}

void OnCollective(int version, Communicator& communicator, uint64_t id,
                  const nccl::EventHead& event, const nccl::CollectiveFields& collective) {
  const auto call = reinterpret_cast<uintptr_t>(event.parent);
  if (collective.function == nullptr || call == kRecordedCall) return;
  const std::string_view function = collective.function;
  // NCCL counts one rank's share of these two, and the whole buffer of the others.
  const int shares =
      function == "AllGather" || function == "ReduceScatter" ? communicator.ranks : 1;
  const uint64_t bytes = collective.count * BytesOfType(collective.data_type) * shares;
  // In v2 a rank counts only what it reports, so equal numbers would be different collectives.
  const bool has_sequence =
      version >= 5 ? call != kCallInGraph
                   : version > 2 && IsNewSequence(communicator, function, collective.sequence);
  RecordOperation(communicator,
                  {.function = collective.function,
                   .communicator_id = id,
                   .rank = event.rank,
                   .bytes = shares > 0 ? &bytes : nullptr,
                   .sequence = has_sequence ? &collective.sequence : nullptr},
                  ClaimKernel(version, call));
}

void RecordTransfer(bool is_send, int peer, uint64_t bytes, Claim claim) {
  RecordOperation(*nccl_plan.communicator,
                  {.function = is_send ? "Send" : "Recv",
                   .communicator_id = nccl_plan.communicator_id,
                   .rank = nccl_plan.rank,
                   .bytes = &bytes,
                   .peer = &peer},
                  claim);
}

void OnTransfer(int version, const Communicator& communicator, uint64_t id,
                const nccl::EventHead& event, const nccl::PointToPointFields& transfer) {
  if (transfer.function == nullptr) return;
  Plan& plan = nccl_plan;
  const bool is_send = strcmp(transfer.function, "Send") == 0;
  const uint64_t bytes = transfer.count * BytesOfType(transfer.data_type);
  if (plan.communicator == nullptr) {
    plan.communicator = &communicator;
    plan.communicator_id = id;
    plan.claim = ClaimKernel(version, reinterpret_cast<uintptr_t>(event.parent));
    plan.rank = event.rank;
    plan.first_peer = transfer.peer;
    plan.first_bytes = bytes;
    plan.first_is_send = is_send;
  } else {
    RecordTransfer(is_send, transfer.peer, bytes, {});
  }
  (is_send ? plan.send_peers : plan.receive_peers) |= uint64_t{1} << (transfer.peer & 63);
  if (!is_send) return;
  plan.sends_to_itself = plan.sends_to_itself || transfer.peer == event.rank;
  plan.bytes_sent += bytes;
}

// NCCL reports an all-to-all, its own or a framework's, only as the sends and receives that it is
// made of. A pipeline's stage talks to two neighbours at most, and never to itself. A gather or a
// scatter has many peers in one direction only.
bool IsAllToAll(const Plan& plan) {
  const int peers = std::min(std::popcount(plan.send_peers), std::popcount(plan.receive_peers));
  const int ranks = plan.communicator->ranks;
  return plan.sends_to_itself ? peers >= 2 : ranks > 3 && peers >= std::min(ranks - 1, 63);
}

void FinishPlan() {
  const Plan& plan = nccl_plan;
  if (plan.communicator != nullptr && Recording()) {
    const bool is_all_to_all = IsAllToAll(plan);
    RecordTransfer(plan.first_is_send, plan.first_peer, plan.first_bytes,
                   is_all_to_all ? Claim() : plan.claim);
    const Operation whole{.function = "AllToAll",
                          .communicator_id = plan.communicator_id,
                          .rank = plan.rank,
                          .bytes = &plan.bytes_sent};
    if (is_all_to_all) RecordOperation(*plan.communicator, whole, plan.claim);
  }
  nccl_plan = {};
}

uintptr_t RememberCall() {
  const uintptr_t number = origins_used++;
  Origin& origin = origins[number % std::size(origins)];
  origin.thread_id = ThreadId();
  origin.ticks = Ticks();
  return kFirstCall + number;
}

uintptr_t OnCollectiveCall(const Communicator& communicator,
                           const nccl::CollectiveCallFields& call) {
  if (call.is_in_graph) return kCallInGraph;
  if (!communicator.hides_broadcasts || call.function == nullptr ||
      strcmp(call.function, "Broadcast") != 0) {
    return RememberCall();
  }
  const uint64_t bytes = call.count * BytesOfType(call.data_type);
  RecordOperation(communicator,
                  {.function = call.function,
                   .communicator_id = communicator.id,
                   .rank = communicator.rank,
                   .bytes = &bytes},
                  {ThreadId(), Ticks()});
  return kRecordedCall;
}

uintptr_t HandleOfEvent(int version, Communicator& communicator, const nccl::EventHead& event) {
  const void* fields = &event + 1;
  uint64_t id = communicator.id;
  const uint64_t type = version >= 5 ? event.type : event.type & 0xff;
  if (version <= 3 && (type == nccl::kCollective || type == nccl::kPointToPoint)) {
    const auto* named = static_cast<const nccl::CommunicatorFields*>(fields);
    id = named->id;
    fields = named + 1;
  }
  switch (type) {
    case nccl::kCollectiveApi:
      return OnCollectiveCall(communicator,
                              *static_cast<const nccl::CollectiveCallFields*>(fields));
    case nccl::kPointToPointApi:
      return static_cast<const nccl::PointToPointCallFields*>(fields)->is_in_graph ? kCallInGraph
                                                                                   : RememberCall();
    case nccl::kKernelLaunch:
      nccl_plan.launch_ticks = Ticks();
      break;
    case nccl::kCollective:
      OnCollective(version, communicator, id, event,
                   *static_cast<const nccl::CollectiveFields*>(fields));
      break;
    case nccl::kPointToPoint:
      OnTransfer(version, communicator, id, event,
                 *static_cast<const nccl::PointToPointFields*>(fields));
      break;
    default:
      break;
  }
  return kOtherEvent;
}

}  // namespace

void* OnNcclEventStart(int version, Communicator* communicator, const nccl::EventHead& event) {
  uintptr_t handle = kOtherEvent;
  if ((version >= 5 ? event.type : event.type & 0xff) == nccl::kGroup) {
    handle = kGroupEvent;
  } else if (Recording() && communicator != nullptr) {
    handle = HandleOfEvent(version, *communicator, event);
  }
  return reinterpret_cast<void*>(handle);
}

void OnNcclEventStop(void* handle) {
  if (reinterpret_cast<uintptr_t>(handle) == kGroupEvent) FinishPlan();
}

}  // namespace planetrace::agent
