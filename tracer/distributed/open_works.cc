#include "tracer/distributed/open_works.h"

#include "tracer/agent/events.h"
#include "tracer/agent/lost_ends.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

constexpr int kWorkSlotBits = 12;
constexpr size_t kWorkSlots = size_t{1} << kWorkSlotBits;
constexpr size_t kWorkSlotsSearched = 32;  // From the one that a work's address hashes to.

// It fits one atomic word, so one step both checks that a slot still holds the same work and claims
// the writing of its start.
struct WorkState {
  uint64_t number : 40;     // Tells it from every other work. It is 0 in a slot that has none.
  uint64_t recording : 24;  // The one in which its start was written, or 0.
};
static_assert(std::atomic<WorkState>::is_always_lock_free);

struct IssuedWork {
  GlooOperation operation;
  uint32_t thread_id;
};

struct WorkTable {
  // Null in a free slot. These lie together, so that a search reads few cache lines.
  std::atomic<const void*> works[kWorkSlots];
  struct Slot {
    std::atomic<WorkState> state;
    IssuedWork issued;  // It does not change while the state has a number.
  } slots[kWorkSlots];
};

std::atomic<WorkTable*> work_table;
std::atomic<uint64_t> works_numbered;
std::atomic<uint32_t> work_recording;  // Numbers the tracer's starts. 0 while it is not recording.
uint32_t last_work_recording;

// Replaces `expected` by `wanted` in the first slot near the work's own that holds it. Returns that
// slot's index, or kWorkSlots.
size_t ClaimWorkSlot(WorkTable& table, const void* work, const void* expected, const void* wanted) {
  const size_t first =
      reinterpret_cast<uintptr_t>(work) * 0x9e3779b97f4a7c15 >> (64 - kWorkSlotBits);
  for (size_t i = 0; i < kWorkSlotsSearched; ++i) {
    const size_t index = (first + i) % kWorkSlots;
    const void* held = table.works[index].load(std::memory_order_relaxed);
    if (held == expected && table.works[index].compare_exchange_strong(held, wanted)) return index;
  }
  return kWorkSlots;
}

// The recording is part of the id, since the daemon may still hold the same work's range from the
// last one. NCCL's ids have none, and so differ from all of these.
uint64_t RangeOfWork(WorkState state) {
  return abi::kCollectiveRangeBit | uint64_t{state.recording} << 40 | state.number;
}

void WriteWorkStart(const IssuedWork& issued, WorkState state, bool was_open_before) {
  const GlooOperation& operation = issued.operation;
  const int64_t now_ns = abi::ReadClockNs(CLOCK_MONOTONIC);
  const int64_t age_ns = now_ns - operation.issued_ns;
  planetrace_arg args[14];
  planetrace_arg* arg = args;
  *arg++ = UintArg(abi::kRangeIdKey, RangeOfWork(state));
  *arg++ = IntArg(abi::kAgeKey, age_ns);
  *arg++ = TextArg("collective", operation.name);
  if (TorchGroup* group = operation.group.Get()) {
    arg = group->AppendIdentity(arg);
    // A number means nothing without the group that counts it.
    if (operation.sequence != 0) *arg++ = UintArg("collective_seq", operation.sequence);
    if (!operation.is_transfer) group->recorded_ms = now_ns / 1'000'000;
  }
  if (operation.payload.bytes) *arg++ = UintArg("collective_bytes", *operation.payload.bytes);
  if (operation.payload.type != nullptr) *arg++ = TextArg("dtype", operation.payload.type);
  if (operation.peer) *arg++ = IntArg("peer", *operation.peer);
  if (operation.tag != 0) *arg++ = IntArg("tag", operation.tag);
  if (was_open_before) *arg++ = IntArg("open_before_ns", age_ns);
  Emit(abi::RecordType::kCollective, Track::kDistributed, Name::Interned(operation.name),
       issued.thread_id, {args, arg});
}

// The issuing thread publishes a work and then reads the recording's number, and the tracer's
// thread does the two in the opposite order. So at least one gets here, and the exchange lets only
// one write.
void WriteWorkStartOnce(WorkTable::Slot& slot, bool was_open_before) {
  WorkState state = slot.state;
  const uint32_t recording = work_recording;
  if (recording == 0 || state.number == 0 || state.recording == recording) return;
  // If the slot is reused during this copy, the exchange fails and the copy is not used.
  const IssuedWork issued = slot.issued;
  const WorkState written{.number = state.number, .recording = recording};
  if (slot.state.compare_exchange_strong(state, written)) {
    WriteWorkStart(issued, written, was_open_before);
  }
}

void WriteWorkEnd(WorkState state, abi::CollectiveEnd end) {
  const uint32_t generation = active.generation.load(std::memory_order_relaxed);
  if (state.recording == 0 || state.recording != work_recording) return;
  const uint64_t range = RangeOfWork(state);
  if (!Emit(abi::RecordType::kRangeEnd, Track::kScopes, {}, range, {},
            static_cast<uint16_t>(end))) {
    KeepLostEnd(abi::RecordType::kRangeEnd, range, generation);
  }
}

// A group has several worker threads, so its collectives can finish out of order.
void NoteFinished(const GlooOperation& operation) {
  TorchGroup* group = operation.group.Get();
  if (group == nullptr || operation.is_transfer) return;
  uint64_t last = group->last_finished;
  while (last < operation.sequence &&
         !group->last_finished.compare_exchange_weak(last, operation.sequence)) {
  }
}

}  // namespace

bool PrepareToFollowWorks() {
  if (work_table == nullptr) work_table = static_cast<WorkTable*>(MapPrivate(sizeof(WorkTable)));
  return work_table != nullptr;
}

void OpenWork(const void* work, const GlooOperation& operation) {
  WorkTable* table = work_table;
  if (table == nullptr) return;
  const size_t index = ClaimWorkSlot(*table, work, nullptr, work);
  if (index == kWorkSlots) {
    if (work_recording == 0) return;
    return ReportLoss(Source::kDistributed,
                      "some collectives, sends or receives are missing, because thousands were "
                      "unfinished at once: wait for them sooner");
  }
  WorkTable::Slot& slot = table->slots[index];
  slot.issued = {operation, ThreadId()};
  slot.state = WorkState{.number = works_numbered++ % (uint64_t{1} << 39) + 1};
  WriteWorkStartOnce(slot, /*was_open_before=*/false);
}

void CloseWork(const void* work, abi::CollectiveEnd end) {
  WorkTable* table = work_table;
  if (table == nullptr) return;
  // The table's own address marks the slot as being closed, since no work can have that.
  const size_t index = ClaimWorkSlot(*table, work, work, table);
  if (index == kWorkSlots) return;
  WorkTable::Slot& slot = table->slots[index];
  if (end == abi::CollectiveEnd::kFinished) NoteFinished(slot.issued.operation);
  const WorkState state = slot.state.exchange({});
  table->works[index] = nullptr;
  WriteWorkEnd(state, end);
}

void StartRecordingWorks() {
  constexpr uint32_t kRecordingNumbers = (1U << 23) - 1;  // Those that fit into a range's id.
  last_work_recording = last_work_recording % kRecordingNumbers + 1;
  work_recording = last_work_recording;
  WorkTable* table = work_table;
  for (size_t i = 0; table != nullptr && i < kWorkSlots; ++i) {
    if (table->works[i] != nullptr) WriteWorkStartOnce(table->slots[i], /*was_open_before=*/true);
  }
}

void StopRecordingWorks() { work_recording = 0; }

void ForgetWorksAfterFork() {
  work_recording = 0;
  work_table = nullptr;
}

}  // namespace planetrace::agent
