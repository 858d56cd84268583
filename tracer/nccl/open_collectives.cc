#include "tracer/nccl/open_collectives.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "tracer/abi/gpu_records.h"
#include "tracer/agent/writer.h"

namespace planetrace::agent {

struct CommunicatorProgress {
  std::atomic<bool> is_in_use;
  std::atomic<uint64_t> newest_finished_kernel;
  uint64_t oldest_open_collective;  // Only SettleCollectives uses it.
};

namespace {

using abi::CollectiveEnd;

// It fits one atomic word, so a callback checks the number and counts its channel in one step.
struct CollectiveState {
  bool operator==(const CollectiveState&) const = default;

  // In a free slot it is 0. While one thread fills or empties the slot it is kSlotIsBusy.
  uint64_t number : 40;
  uint64_t channels : 8;
  uint64_t started : 8;
  uint64_t stopped : 8;
};
static_assert(std::atomic<CollectiveState>::is_always_lock_free);
constexpr uint64_t kSlotIsBusy = (uint64_t{1} << 40) - 1;

struct CollectiveSlot {
  std::atomic<CollectiveState> state;
  std::atomic<CommunicatorProgress*> communicator;
  std::atomic<uint64_t> kernel;
  std::atomic<uint64_t> last_stop_ticks;
  std::atomic<bool> end_found_no_room;
  CollectiveState when_it_looked_over;  // Only SettleCollectives uses it.
};

// CUDA queues about a thousand launches before it makes the job wait.
constinit CollectiveSlot collective_slots[4096]{};
constinit CommunicatorProgress followed_communicators[1024]{};
std::atomic<uint64_t> collectives_numbered;
std::atomic<int> open_collective_count;

CollectiveSlot& SlotOf(uint64_t number) {
  return collective_slots[number % std::size(collective_slots)];
}

bool IsOpen(CollectiveState state) { return state.number != 0 && state.number != kSlotIsBusy; }
bool AllChannelsStopped(CollectiveState state) { return state.stopped >= state.channels; }
bool RanAndCameToRest(CollectiveState state) {
  return state.stopped > 0 && state.stopped == state.started;
}

// False if the buffer is full.
bool WriteCollectiveEnd(uint64_t number, CollectiveEnd how, uint64_t ticks) {
  const Writer writer;
  if (!writer) return true;
  constexpr uint32_t kBytes = sizeof(abi::RecordHead) + sizeof(abi::WideBody);
  const abi::RecordHead head{.type = abi::RecordType::kRangeEnd,
                             .depth = static_cast<uint16_t>(how),
                             .value = kBytes,
                             .ticks = ticks};
  const abi::WideBody body{.id = abi::kCollectiveRangeBit | number};
  char* to = writer.Reserve(kBytes);
  if (to == nullptr) return false;
  memcpy(to, &head, sizeof head);
  memcpy(to + sizeof head, &body, sizeof body);
  writer.Commit(kBytes);
  return true;
}

// Records the end and frees the slot, unless its state has changed since it was `seen`. An end that
// cannot be written leaves the slot as if all channels had stopped, for SettleCollectives to retry.
void EndCollective(CollectiveSlot& slot, CollectiveState seen, CollectiveEnd how) {
  if (!slot.state.compare_exchange_strong(seen, {.number = kSlotIsBusy})) return;
  const uint64_t last_stop_ticks = slot.last_stop_ticks;
  if (how == CollectiveEnd::kFinished && last_stop_ticks == 0) how = CollectiveEnd::kUntimed;
  if (WriteCollectiveEnd(seen.number, how,
                         how == CollectiveEnd::kFinished ? last_stop_ticks : Ticks())) {
    slot.end_found_no_room = false;
    slot.state = CollectiveState{};
    --open_collective_count;
    return;
  }
  if (how != CollectiveEnd::kFinished) slot.last_stop_ticks = 0;
  seen.started = seen.stopped = seen.channels;
  slot.end_found_no_room = true;
  slot.state = seen;
}

// NCCL's proxy thread skips a channel's event if the channel both starts and finishes between two
// of its reads. Such a collective must not look hung, and either of these gives it away:
//   - A communicator runs its kernels in order, and a later one has finished.
//   - A kernel's channels begin together, unless an earlier collective of the same kernel holds
//     them up. There is no such collective, and all the channels that began have stopped.
bool LooksOver(const CollectiveSlot& slot, CollectiveState state) {
  const CommunicatorProgress& communicator = *slot.communicator;
  return communicator.newest_finished_kernel > slot.kernel ||
         (RanAndCameToRest(state) && communicator.oldest_open_collective == state.number);
}

void FindOldestOpenCollectives() {
  for (CommunicatorProgress& communicator : followed_communicators) {
    communicator.oldest_open_collective = UINT64_MAX;
  }
  for (const CollectiveSlot& slot : collective_slots) {
    const CollectiveState state = slot.state;
    if (!IsOpen(state)) continue;
    uint64_t& oldest = slot.communicator.load()->oldest_open_collective;
    oldest = std::min(oldest, uint64_t{state.number});
  }
}

}  // namespace

CommunicatorProgress* FollowCommunicator() {
  for (CommunicatorProgress& communicator : followed_communicators) {
    if (!communicator.is_in_use.exchange(true)) return &communicator;
  }
  return nullptr;
}

void ReleaseCommunicator(CommunicatorProgress& communicator) {
  for (CollectiveSlot& slot : collective_slots) {
    if (open_collective_count == 0) break;
    const CollectiveState state = slot.state;
    if (!IsOpen(state) || slot.communicator != &communicator) continue;
    const bool is_over =
        RanAndCameToRest(state) || communicator.newest_finished_kernel > slot.kernel;
    EndCollective(slot, state, is_over ? CollectiveEnd::kFinished : CollectiveEnd::kAborted);
  }
  communicator.is_in_use = false;
}

uint64_t OpenCollective(CommunicatorProgress& communicator, uint64_t kernel, uint8_t channels) {
  const uint64_t number = collectives_numbered++ % (kSlotIsBusy - 1) + 1;
  CollectiveSlot& slot = SlotOf(number);
  CollectiveState vacant{};
  if (!slot.state.compare_exchange_strong(vacant, {.number = kSlotIsBusy})) return 0;
  ++open_collective_count;
  slot.communicator = &communicator;
  slot.kernel = kernel;
  slot.last_stop_ticks = 0;
  slot.state = CollectiveState{.number = number, .channels = channels};
  return number;
}

void OnChannelStart(uint64_t collective) {
  CollectiveSlot& slot = SlotOf(collective);
  CollectiveState seen = slot.state;
  CollectiveState next{};
  do {
    if (seen.number != collective || seen.started == seen.channels) return;
    next = seen;
    ++next.started;
  } while (!slot.state.compare_exchange_weak(seen, next));
}

void OnChannelStop(uint64_t collective) {
  CollectiveSlot& slot = SlotOf(collective);
  CollectiveState seen = slot.state;
  CollectiveState next{};
  do {
    // When NCCL skips a channel's start, it stops the handle of some earlier channel again.
    if (seen.number != collective || seen.stopped == seen.started) return;
    slot.last_stop_ticks = Ticks();
    next = seen;
    ++next.stopped;
  } while (!slot.state.compare_exchange_weak(seen, next));
  if (!AllChannelsStopped(next)) return;
  slot.communicator.load()->newest_finished_kernel = slot.kernel.load();
  EndCollective(slot, next, CollectiveEnd::kFinished);
}

bool SettleCollectives() {
  if (open_collective_count == 0) return false;
  FindOldestOpenCollectives();
  bool may_end_more = false;
  for (CollectiveSlot& slot : collective_slots) {
    const CollectiveState state = slot.state;
    if (!IsOpen(state) || !(AllChannelsStopped(state) || LooksOver(slot, state))) continue;
    // The missing events may only be late, so it has to look the same twice.
    if (AllChannelsStopped(state) || slot.when_it_looked_over == state) {
      EndCollective(slot, state, CollectiveEnd::kFinished);
    }
    slot.when_it_looked_over = state;
    may_end_more = true;
  }
  return may_end_more;
}

bool HasUnwrittenCollectiveEnds() {
  return open_collective_count > 0 &&
         std::ranges::any_of(collective_slots, [](const CollectiveSlot& slot) {
           return slot.end_found_no_room.load();
         });
}

}  // namespace planetrace::agent
