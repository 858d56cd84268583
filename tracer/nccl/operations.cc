#include "tracer/nccl/operations.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <optional>
#include <utility>

#include "tracer/agent/events.h"
#include "tracer/agent/system.h"
#include "tracer/distributed/c10d.h"
#include "tracer/nccl/collective_record.h"
#include "tracer/nccl/missing_ends.h"
#include "tracer/nccl/transfers.h"

namespace planetrace::agent {
namespace {

// NCCL only passes a handle back, to stop its event or as another event's parent, and may do so at
// any later time. So a handle points to nothing: all that it says is in its own bits.
struct EventHandle {
  enum Kind : uint64_t {
    kOther = 1,
    kGroupOfCalls,
    kKernelGroup,
    kCall,            // `number` finds its CallSite.
    kCallInGraph,     // Its Coll event comes again at every replay.
    kRecordedCall,    // A hidden Broadcast, whose record has been written already.
    kOpenCollective,  // `number` is from OpenCollective.
    kChannel,         // Likewise.
  };

  Kind kind : 7;
  uint64_t has_reliable_end : 1;  // Of a kCall.
  uint64_t number : 56;
};

// When and where the job made a call, for the Coll event that may come on another thread.
struct CallSite {
  std::atomic<uint32_t> thread_id;
  std::atomic<uint64_t> ticks;
};
CallSite recent_calls[4096];
std::atomic<uint64_t> calls_numbered;

// The number of the GroupApi event that this thread is inside, or 0.
__thread uint64_t group_of_calls __attribute__((tls_model("initial-exec")));

// The Group event that this thread is inside.
struct KernelGroup {
  uint64_t number;        // 0 outside a Group.
  uint64_t launch_ticks;  // From KernelLaunch, which comes just before the Group.
  bool is_labelled;
  TransferBatch transfers;
};
__thread KernelGroup kernel_group __attribute__((tls_model("initial-exec")));

std::atomic<uint64_t> nccl_groups_numbered;

// NCCL also calls between captures: if it reports ends, and for graphs that were built during one.
bool RecordingCollectives() { return Recording(Source::kNccl); }

// "ncclBfloat16" has 2 bytes, and "ncclFloat8e4m3" 1. NCCL calls ncclUint8 "Unknown".
uint64_t BytesOfType(const char* data_type) {
  if (data_type == nullptr) return 0;
  return std::max(strtoul(data_type + strcspn(data_type, "0123456789"), nullptr, 10) / 8, 1UL);
}

EventHandle OnCallInGraph(Communicator& communicator) {
  communicator.has_unreliable_ends = true;
  return {EventHandle::kCallInGraph};
}

EventHandle RememberCall(bool has_reliable_end) {
  if (!RecordingCollectives()) return {EventHandle::kOther};
  const uint64_t number = calls_numbered++;
  CallSite& call = recent_calls[number % std::size(recent_calls)];
  call.thread_id = ThreadId();
  call.ticks = Ticks();
  return {.kind = EventHandle::kCall, .has_reliable_end = has_reliable_end, .number = number};
}

EventHandle OnTransferCall(Communicator& communicator, const nccl::PointToPointCallFields& call) {
  if (call.is_in_graph) return OnCallInGraph(communicator);
  communicator.has_unreliable_ends = true;
  return RememberCall(/*has_reliable_end=*/false);
}

EventHandle OnCollectiveCall(Communicator& communicator, const nccl::CollectiveCallFields& call) {
  if (call.is_in_graph) return OnCallInGraph(communicator);
  const bool is_broadcast = call.function != nullptr && strcmp(call.function, "Broadcast") == 0;
  const uint64_t group = group_of_calls;
  const bool is_fused =
      std::exchange(communicator.group_of_last_call, group) == group && group != 0;
  if (is_fused && is_broadcast) communicator.has_unreliable_ends = true;
  if (!is_broadcast || !communicator.hides_broadcasts || !RecordingCollectives()) {
    return RememberCall(communicator.asks_for_ends && !communicator.has_unreliable_ends);
  }
  RecordOperation(communicator,
                  {.function = call.function,
                   .communicator_id = communicator.id,
                   .rank = communicator.rank,
                   .bytes = call.count * BytesOfType(call.data_type),
                   .data_type = call.data_type},
                  {ThreadId(), Ticks()});
  return {EventHandle::kRecordedCall};
}

// A kernel is labelled with only the first of the operations that NCCL has fused into it. For the
// rest, and for a graph's, this returns no launch.
KernelLaunch TakeKernelLaunch(int interface, EventHandle call) {
  if (kernel_group.number == 0 || std::exchange(kernel_group.is_labelled, true)) return {};
  if (interface < 5) return {.thread_id = ThreadId()};
  if (call.kind == EventHandle::kCallInGraph) return {};
  if (kernel_group.launch_ticks != 0) return {ThreadId(), kernel_group.launch_ticks};
  // This is CUDA's callback thread, so the launch is the one that followed the job's call.
  const bool is_remembered =
      call.kind == EventHandle::kCall && calls_numbered - call.number <= std::size(recent_calls);
  if (!is_remembered) return {};
  const CallSite& site = recent_calls[call.number % std::size(recent_calls)];
  return {site.thread_id, site.ticks};
}

// The number that the collective has on every rank, if there is one. NCCL counts each function
// separately, and leaves out the replays of graphs.
std::optional<uint64_t> SequenceOf(int interface, Communicator& communicator, EventHandle call,
                                   const nccl::CollectiveFields& collective) {
  // In v2 a rank counts only what it reports, so equal numbers would be different collectives.
  if (interface == 2) return std::nullopt;
  constexpr std::string_view kFunctions[] = {"Broadcast", "Reduce", "AllGather", "ReduceScatter",
                                             "AllReduce"};
  static_assert(std::size(kFunctions) == std::extent_v<decltype(Communicator::sequences)>);
  const size_t index = std::ranges::find(kFunctions, collective.function) - std::begin(kFunctions);
  const bool is_replay = interface >= 5 && call.kind == EventHandle::kCallInGraph;
  if (index == std::size(kFunctions)) {
    return is_replay ? std::nullopt : std::optional(collective.sequence);
  }
  Communicator::Sequence& sequence = communicator.sequences[index];
  if (interface < 5) {
    // A replay has the number of the next ordinary collective, and nothing tells the two apart.
    // The number goes to whichever comes first.
    const uint64_t next = collective.sequence + 1;
    if (std::atomic_ref(sequence.next).exchange(next) == next) return std::nullopt;
    return collective.sequence;
  }
  // NCCL does count a replay that has kKernelChannel set. Other ranks may have been started without
  // it, so those replays are taken off again.
  const std::atomic_ref replays_counted(sequence.replays_counted);
  if (!is_replay) return collective.sequence - replays_counted;
  if (communicator.asks_for_ends) ++replays_counted;
  return std::nullopt;
}

EventHandle OnCollective(int interface, Communicator& communicator, uint64_t communicator_id,
                         const nccl::EventHead& event, const nccl::CollectiveFields& collective) {
  const auto call = std::bit_cast<EventHandle>(event.parent);
  if (collective.function == nullptr || call.kind == EventHandle::kRecordedCall) {
    return {EventHandle::kOther};
  }
  NcclOperation operation{.function = collective.function,
                          .communicator_id = communicator_id,
                          .rank = event.rank,
                          .data_type = collective.data_type,
                          .sequence = SequenceOf(interface, communicator, call, collective)};
  if (!RecordingCollectives()) return {EventHandle::kOther};

  // NCCL counts one rank's share of these two, and the whole buffer of the others.
  const std::string_view function = collective.function;
  const int shares =
      function == "AllGather" || function == "ReduceScatter" ? communicator.ranks : 1;
  if (shares > 0) operation.bytes = collective.count * BytesOfType(collective.data_type) * shares;

  if (!communicator.asks_for_ends) OnCollectiveWithoutEnd();
  if (call.kind == EventHandle::kCall && call.has_reliable_end && collective.channels > 0 &&
      kernel_group.number != 0 && communicator.progress != nullptr && DaemonReadsEnds()) {
    operation.open_number =
        OpenCollective(*communicator.progress, kernel_group.number, collective.channels);
  }
  RecordOperation(communicator, operation, TakeKernelLaunch(interface, call));
  if (operation.open_number == 0) return {EventHandle::kOther};
  return {.kind = EventHandle::kOpenCollective, .number = operation.open_number};
}

void OnTransfer(int interface, const Communicator& communicator, uint64_t communicator_id,
                const nccl::EventHead& event, const nccl::PointToPointFields& fields) {
  if (fields.function == nullptr || !RecordingCollectives()) return;
  const Transfer transfer{.is_send = strcmp(fields.function, "Send") == 0,
                          .peer = fields.peer,
                          .bytes = fields.count * BytesOfType(fields.data_type),
                          .data_type = fields.data_type,
                          .communicator_id = communicator_id,
                          .rank = event.rank};
  // There is no Group event if the capture began between two calls of the group.
  if (kernel_group.number == 0) return RecordTransfer(communicator, transfer, {});
  kernel_group.transfers.Add(communicator, transfer,
                             TakeKernelLaunch(interface, std::bit_cast<EventHandle>(event.parent)));
}

EventHandle OnChannel(const nccl::EventHead& event) {
  const auto collective = std::bit_cast<EventHandle>(event.parent);
  if (collective.kind != EventHandle::kOpenCollective) return {EventHandle::kOther};
  OnChannelStart(collective.number);
  return {.kind = EventHandle::kChannel, .number = collective.number};
}

// PyTorch gives each pair of ranks in a group a further communicator for their sends and receives.
// That one has other members than the group, which its size shows.
void NoteCallingTorchGroup(Communicator& communicator) {
  TorchGroup* group = TakeCallingTorchGroup();
  if (group == nullptr || group == communicator.torch_group.Get()) return;
  if (group->size == communicator.ranks && group->rank == communicator.rank) {
    communicator.torch_group = TorchGroupHandle::Of(group);
  }
}

template <typename Fields>
const Fields& FieldsAt(const void* address) {
  return *static_cast<const Fields*>(address);
}

EventHandle StartEventOf(int interface, Communicator* communicator, const nccl::EventHead& event) {
  const uint64_t type = interface >= 5 ? event.type : event.type & 0xff;
  // This one may come after its communicator has been freed, if that shared its proxy thread.
  if (type == nccl::kKernelChannel) return OnChannel(event);
  if (communicator == nullptr) return {EventHandle::kOther};

  const void* fields = &event + 1;
  uint64_t id = communicator->id;
  if (interface <= 3 && (type == nccl::kCollective || type == nccl::kPointToPoint)) {
    const auto& named = FieldsAt<nccl::CommunicatorFields>(fields);
    id = named.id;
    fields = &named + 1;
  }
  // From v5 on, NCCL reports each call as it is made.
  const bool is_call = interface >= 5
                           ? type == nccl::kCollectiveApi || type == nccl::kPointToPointApi
                           : type == nccl::kCollective || type == nccl::kPointToPoint;
  if (is_call) NoteCallingTorchGroup(*communicator);
  switch (type) {
    case nccl::kGroupApi:
      group_of_calls = ++nccl_groups_numbered;
      return {EventHandle::kGroupOfCalls};
    case nccl::kCollectiveApi:
      return OnCollectiveCall(*communicator, FieldsAt<nccl::CollectiveCallFields>(fields));
    case nccl::kPointToPointApi:
      return OnTransferCall(*communicator, FieldsAt<nccl::PointToPointCallFields>(fields));
    case nccl::kKernelLaunch:
      kernel_group.launch_ticks = Ticks();
      break;
    case nccl::kGroup:
      kernel_group.number = ++nccl_groups_numbered;
      return {EventHandle::kKernelGroup};
    case nccl::kCollective:
      return OnCollective(interface, *communicator, id, event,
                          FieldsAt<nccl::CollectiveFields>(fields));
    case nccl::kPointToPoint:
      OnTransfer(interface, *communicator, id, event, FieldsAt<nccl::PointToPointFields>(fields));
      break;
    default:
      break;
  }
  return {EventHandle::kOther};
}

}  // namespace

void* OnNcclEventStart(int interface, Communicator* communicator, const nccl::EventHead& event) {
  return std::bit_cast<void*>(StartEventOf(interface, communicator, event));
}

void OnNcclEventStop(void* handle) {
  const auto event = std::bit_cast<EventHandle>(handle);
  switch (event.kind) {
    case EventHandle::kGroupOfCalls:
      group_of_calls = 0;
      break;
    case EventHandle::kKernelGroup:
      if (RecordingCollectives()) kernel_group.transfers.Finish();
      kernel_group = {};
      TakeCallingTorchGroup();  // A group that was asked only to end a batch has made no call.
      break;
    case EventHandle::kChannel:
      OnChannelStop(event.number);
      break;
    default:
      break;
  }
}

}  // namespace planetrace::agent
