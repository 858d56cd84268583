#include "tracer/stacks/native_stacks.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "tracer/abi/ticks.h"
#include "tracer/stacks/perf_refusal.h"

namespace planetrace::stacks {
namespace {

// How much of a stack is looked at. Python frames tell the rest of a thread that has them.
constexpr uint32_t kPythonThreadStackBytes = 2 * PerfEvent::kStackBytes;
constexpr uint32_t kNativeThreadStackBytes = 6 * PerfEvent::kStackBytes;
// A saved frame pointer leads no further up the stack than this.
constexpr uint64_t kLargestFrameBytes = 256 << 10;

// What native stacks may write. A burst is a quarter of the smallest buffer.
constexpr int64_t kNativeBytesEachTick = 16 << 10;
constexpr int64_t kNativeBurstBytes = 64 << 10;

// How many threads with Python frames, and how many without, are armed at an average tick.
constexpr uint32_t kTurnsEachTick = 3;
constexpr uint32_t kMostArmsEachTick = 16;
constexpr uint32_t kMostOpensEachTick = 16;
constexpr uint32_t kIdleEventTicks = 1000;

// A thread that has not fired after so much CPU time is in a long system call, where each period's
// interrupt slows it down. It is then left alone for so many times the time that it lost.
constexpr int64_t kInKernelNs = 6 * PerfEvent::kPeriodNs;
constexpr int64_t kRestFactor = 300;
// Getting back onto a core is time in the kernel too. In a virtual machine, where each period's
// interrupt is costly, it has been seen to take 240 us.
constexpr int64_t kBackOnCoreNs = 50 * PerfEvent::kPeriodNs;
constexpr int64_t kSpinNs = 10 * PerfEvent::kPeriodNs;
// `planetrace stacks` has only the first tick, so that one waits for threads to get a core.
constexpr int64_t kFirstTickPatienceNs = 40'000'000;
constexpr uint32_t kFirstTickPollUs = 100;

int64_t NativeNowNs() { return abi::ReadClockNs(CLOCK_MONOTONIC); }

// On x86-64, glibc puts a thread's control block at the top of its stack. Its first and third words
// point to itself.
size_t WordsBelowTop(std::span<const uint64_t> words, uint64_t address) {
  for (size_t i = 0; i + 2 < words.size(); ++i, address += sizeof words[0]) {
    if (words[i] == address && words[i + 2] == address && words[i + 1] != address) return i;
  }
  return words.size();
}

}  // namespace

std::optional<abi::PythonKeys> NativeStacks::PythonPosition::ReadAgain() {
  PythonStacks::Stack stack;
  if (python_.Read(thread_id_, stack) != PythonStacks::Failure::kNone) return std::nullopt;
  return abi::PythonKeys::Of(stack.frames);
}

NativeStacks::NativeStacks(ProcessMemory memory, int proc_fd, RecordSink& sink)
    : memory_(memory),
      sink_(sink),
      spare_bytes_(kNativeBurstBytes),
      mappings_(memory, proc_fd, sink) {}

void NativeStacks::LimitDescriptors(uint32_t count) { max_events_ = std::min(count, kMaxEvents); }

void NativeStacks::BeginTick() {
  ++tick_;
  tick_ns_ = NativeNowNs();
  spare_bytes_ = std::min(spare_bytes_ + kNativeBytesEachTick, kNativeBurstBytes);
  arms_left_ = kMostArmsEachTick;
  opens_left_ = kMostOpensEachTick;
  for (Turns* turns : {&python_turns_, &other_turns_}) {
    *turns = {.every = std::max(1U, (turns->runnable + kTurnsEachTick - 1) / kTurnsEachTick)};
  }
  // One slot a tick is looked at, to give its locked memory back.
  const Slot& slot = slots_[tick_ % kMaxEvents];
  if (slot.thread_id != 0 && tick_ - slot.seen_tick > kIdleEventTicks) Forget(slot.thread_id);
}

void NativeStacks::Forget(int32_t thread_id) {
  for (Slot& slot : slots_) {
    if (slot.thread_id != thread_id) continue;
    slot.event.Close();
    slot.thread_id = 0;
  }
}

void NativeStacks::GiveUpPerf(const char* reason) {
  perf_ = PerfAccess::kRefused;
  sink_.Remark(reason);
}

bool NativeStacks::OpenEvent(Slot& slot, int32_t thread_id) {
  if (perf_ == PerfAccess::kUntried) {
    if (const char* reason = WhyPerfMustNotBeTried(memory_)) {
      GiveUpPerf(reason);
      return false;
    }
    perf_ = PerfAccess::kWithKernel;
  }
  int error = slot.event.Open(thread_id, perf_ == PerfAccess::kWithKernel);
  if (perf_ == PerfAccess::kWithKernel && (error == EACCES || error == EPERM)) {
    perf_ = PerfAccess::kUserOnly;
    error = slot.event.Open(thread_id, /*in_kernel=*/false);
  }
  if (error == ESRCH) return false;
  if (error == 0 && slot.event.MapRing() == 0) return true;
  if (!IsPerfShortage(error)) {
    GiveUpPerf(ExplainPerfFailure(error));
    return false;
  }

  // From now on the threads share the events that are open.
  slot.event.Close();
  opens_left_ = 0;
  max_events_ = static_cast<uint32_t>(&slot - slots_);
  if (max_events_ == 0) GiveUpPerf(ExplainPerfFailure(error));
  return false;
}

// When all are taken, one a tick passes to another thread: that whose last turn is longest ago.
NativeStacks::Slot* NativeStacks::FreeSlot() {
  Slot* oldest = nullptr;
  for (Slot& slot : std::span(slots_, max_events_)) {
    if (slot.thread_id == 0) return &slot;
    const bool awaits_sample = slot.event.is_armed() && tick_ - slot.seen_tick <= 1;
    if (!awaits_sample && (oldest == nullptr || slot.armed_tick < oldest->armed_tick)) {
      oldest = &slot;
    }
  }
  opens_left_ = 0;
  if (oldest != nullptr) Forget(oldest->thread_id);
  return oldest;
}

NativeStacks::Slot* NativeStacks::SlotOf(int32_t thread_id) {
  for (Slot& slot : slots_) {
    if (slot.thread_id == thread_id) return &slot;
  }
  if (perf_ == PerfAccess::kRefused || opens_left_ == 0) return nullptr;
  --opens_left_;
  Slot* slot = FreeSlot();
  if (slot == nullptr || !OpenEvent(*slot, thread_id)) return nullptr;
  slot->thread_id = thread_id;
  slot->armed_tick = 0;
  slot->rests_until_ns = 0;
  return slot;
}

void NativeStacks::RestIfInKernel(Slot& slot, int64_t cpu_ns) const {
  if (cpu_ns > kInKernelNs && perf_ == PerfAccess::kUserOnly) {
    slot.rests_until_ns = tick_ns_ + (cpu_ns - kInKernelNs) * kRestFactor;
  }
}

bool NativeStacks::AwaitSample(Slot& slot, bool is_on_core) {
  const int64_t spin_until_ns = is_on_core ? NativeNowNs() + kSpinNs : 0;
  while (!slot.event.HasFired()) {
    const int64_t now_ns = NativeNowNs();
    if (now_ns < spin_until_ns) continue;
    const bool may_sleep = tick_ == 1 && now_ns - tick_ns_ < kFirstTickPatienceNs;
    if ((is_on_core || may_sleep) && slot.event.ArmedCpuNs() > kInKernelNs) {
      if (slot.event.HasFired()) break;
      RestIfInKernel(slot, slot.event.Cancel());
      return false;
    }
    if (!may_sleep) return false;
    usleep(kFirstTickPollUs);
  }
  return true;
}

std::string_view NativeStacks::TakeLate(Slot& slot, const PythonPosition& python) {
  if (!slot.event.HasFired()) {
    if (slot.event.ArmedCpuNs() > kInKernelNs) RestIfInKernel(slot, slot.event.Cancel());
    return {};
  }
  const std::optional<PerfEvent::Sample> sample = slot.event.TakeSample(raw_);
  if (!sample) return {};
  RestIfInKernel(slot, sample->cpu_ns);
  // The thread may have come out of a long system call, and be on its next line already.
  if (python.exists && sample->cpu_ns > kBackOnCoreNs && perf_ == PerfAccess::kUserOnly) return {};
  BeginStack(sample->registers, slot.python, abi::NativeStack::kIsLate);
  PickWords(sample->stack_bytes);
  return FinishStack();
}

std::string_view NativeStacks::TakeFresh(Slot& slot, PythonPosition& python) {
  const auto callers = static_cast<uint32_t>(python.keys.callers >> 32) + slot.thread_id;
  uint32_t& known = known_callers_[callers % std::size(known_callers_)];
  bool has_moved = false;
  const auto is_still_of_use = [&] {
    const std::optional<abi::PythonKeys> now = python.exists ? python.ReadAgain() : python.keys;
    has_moved |= now != python.keys;
    return !has_moved || (known != callers && now && now->callers == python.keys.callers);
  };
  if (!is_still_of_use()) return {};
  --arms_left_;
  slot.armed_tick = tick_;
  slot.python = python.keys;
  const bool is_on_core = slot.event.Arm();
  if (!slot.event.is_armed() || !AwaitSample(slot, is_on_core)) return {};
  const bool is_of_use = is_still_of_use();
  const std::optional<PerfEvent::Sample> sample = slot.event.TakeSample(is_of_use ? raw_ : nullptr);
  if (!sample || !is_of_use) return {};
  known = callers;
  BeginStack(sample->registers, python.keys, has_moved ? abi::NativeStack::kPythonMoved : 0);
  PickWords(sample->stack_bytes);
  // The frames beyond the kernel's copy are the oldest, and so hardly have changed since.
  if (sample->stack_bytes == PerfEvent::kStackBytes) {
    ReadOn(python.exists ? kPythonThreadStackBytes : kNativeThreadStackBytes);
  }
  return FinishStack();
}

std::string_view NativeStacks::OfRunnable(int32_t thread_id, PythonPosition& python) {
  Turns& turns = python.exists ? python_turns_ : other_turns_;
  ++turns.runnable;
  Slot* slot = SlotOf(thread_id);
  if (slot == nullptr) return {};
  slot->seen_tick = tick_;
  // Blocked threads stop at zero, so that they cannot use up the share of those that work.
  if (spare_bytes_ <= -kNativeBytesEachTick) return {};
  mappings_.Refresh(tick_, tick_ns_);

  const std::string_view late = slot->event.is_armed() ? TakeLate(*slot, python) : "";
  const bool has_turn = slot->armed_tick == 0 || tick_ - slot->armed_tick >= turns.every;
  if (slot->event.is_armed() || !has_turn || arms_left_ == 0 || tick_ns_ < slot->rests_until_ns) {
    return late;
  }
  const uint32_t stacks_before = stacks_begun_;
  const std::string_view fresh = TakeFresh(*slot, python);
  return stacks_begun_ == stacks_before ? late : fresh;
}

std::optional<std::string_view> NativeStacks::OfBlocked(uint64_t sp, uint64_t pc,
                                                        const PythonPosition& python) {
  if (sp == 0) return "";
  if (spare_bytes_ <= 0) return std::nullopt;
  mappings_.Refresh(tick_, tick_ns_);
  if (mappings_.is_empty()) return "";
  // The thread may stay for days, so its stack must not lack a library that has just been loaded.
  if (mappings_.may_have_changed()) return std::nullopt;
  if (mappings_.Find(pc) == nullptr) return "";
  BeginStack({.pc = pc, .sp = sp}, python.keys, 0);
  ReadOn(python.exists ? kPythonThreadStackBytes : kNativeThreadStackBytes);
  const std::string_view stack = FinishStack();
  return stack.empty() ? std::nullopt : std::optional(stack);
}

void NativeStacks::BeginStack(const abi::NativeRegisters& registers, abi::PythonKeys python,
                              uint32_t flags) {
  ++stacks_begun_;
  word_count_ = 0;
  stack_.head = {.registers = registers, .python = python, .flags = flags};
  NativeMappings::Entry* code = mappings_.Find(registers.pc);
  if (code == nullptr) mappings_.SuspectChange();
  is_announced_ = code != nullptr && mappings_.Announce(*code);
  // On arm64 this may be the return address, which is then nowhere on the stack.
  if (NativeMappings::Entry* caller =
          mappings_.Find(registers.other & abi::StackWord::kValueMask)) {
    is_announced_ = is_announced_ && mappings_.Announce(*caller);
  }
}

// `raw_` holds the next `bytes` of the stack.
void NativeStacks::PickWords(uint32_t bytes) {
  abi::NativeStack& head = stack_.head;
  for (const uint64_t word : std::span(raw_, bytes / sizeof(uint64_t))) {
    if (!is_announced_ || word_count_ == abi::kMaxStackWords) return;
    const uint64_t address = head.registers.sp + head.copied_bytes;
#ifdef __aarch64__
    const uint64_t value = word & abi::StackWord::kValueMask;
#else
    const uint64_t value = word;
#endif
    bool is_wanted = value - address < kLargestFrameBytes && value % sizeof word == 0;
    if (NativeMappings::Entry* code = is_wanted ? nullptr : mappings_.Find(value)) {
      is_wanted = is_announced_ = mappings_.Announce(*code);
    }
    const auto index = static_cast<uint16_t>(head.copied_bytes / sizeof word);
    if (is_wanted) stack_.words[word_count_++] = {index, value};
    head.copied_bytes += sizeof word;
  }
}

// It stops at the top of the stack, or else where the memory above that cannot be read.
void NativeStacks::ReadOn(uint32_t until_bytes) {
  constexpr size_t kPieceBytes = 8 << 10;
  const abi::NativeStack& head = stack_.head;
  while (head.copied_bytes < until_bytes && is_announced_ && word_count_ < abi::kMaxStackWords) {
    const uint64_t address = head.registers.sp + head.copied_bytes;
    const size_t words = memory_.ReadSome(address, raw_, kPieceBytes) / sizeof raw_[0];
    const size_t bytes = WordsBelowTop({raw_, words}, address) * sizeof raw_[0];
    PickWords(static_cast<uint32_t>(bytes));
    if (bytes < kPieceBytes) return;
  }
}

std::string_view NativeStacks::FinishStack() {
  if (!is_announced_) return {};
  const size_t bytes = sizeof stack_.head + word_count_ * sizeof(abi::StackWord);
  spare_bytes_ -= static_cast<int64_t>(bytes);
  return {reinterpret_cast<const char*>(&stack_), bytes};
}

}  // namespace planetrace::stacks
