// Takes the native part of each sample, as tracer/abi/native_stack.h describes it.
//
// A blocked thread's stack stands still, and is simply copied. That of a runnable thread comes from
// a PerfEvent, and must be of the same instant as its Python frames, or time in a library lands
// under the wrong line:
//
//   on a core:    Python frames, the same again, arm, wait some 10 us, Python frames the same still
//   on no core:   Python frames, arm ... and a later sample carries the stack, marked as late
//
// Pure Python hardly ever passes the second reading. It is interrupted only once on each path of
// calls, to learn which native code has called it. Where a sample has no stack of its own, the
// daemon gives it the last that went with its Python frames.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tracer/abi/stack_records.h"
#include "tracer/stacks/native_mappings.h"
#include "tracer/stacks/perf_event.h"
#include "tracer/stacks/python_stacks.h"

namespace planetrace::stacks {

class NativeStacks {
 public:
  static constexpr uint32_t kMaxEvents = 128;

  // A thread's Python frames, as its sample has them.
  class PythonPosition {
   public:
    PythonPosition(PythonStacks& python, uint32_t thread_id,
                   std::span<const abi::PythonFrame> frames)
        : keys(abi::PythonKeys::Of(frames)),
          exists(!frames.empty()),
          python_(python),
          thread_id_(thread_id) {}
    // Empty if they cannot be read now. It overwrites what PythonStacks::Read gave before.
    std::optional<abi::PythonKeys> ReadAgain();

    const abi::PythonKeys keys;
    const bool exists;

   private:
    PythonStacks& python_;
    const uint32_t thread_id_;
  };

  // The arguments are the Sampler's.
  NativeStacks(ProcessMemory memory, int proc_fd, RecordSink& sink);

  // It keeps one open for each thread that has lately been runnable.
  void LimitDescriptors(uint32_t count);
  void BeginTick();

  // These two give a sample's `native_bytes`, which are valid until the next call and may be none.
  // Nothing, if they cannot be had at this tick but can at a later one.
  std::optional<std::string_view> OfBlocked(uint64_t sp, uint64_t pc, const PythonPosition& python);
  // `thread_id` is as the caller sees it.
  std::string_view OfRunnable(int32_t thread_id, PythonPosition& python);
  // The thread has ended.
  void Forget(int32_t thread_id);

 private:
  enum class PerfAccess { kUntried, kWithKernel, kUserOnly, kRefused };
  struct Slot {
    int32_t thread_id = 0;  // 0 if the slot is free.
    PerfEvent event;
    abi::PythonKeys python{};  // Of the frames at which it was last armed.
    uint32_t armed_tick = 0;   // 0 if it never was.
    uint32_t seen_tick = 0;
    int64_t rests_until_ns = 0;
  };
  // Arming costs a thread on a core some 25 us. When many are runnable, they take turns.
  struct Turns {
    uint32_t every = 1;  // Ticks from one of a thread's turns to its next.
    uint32_t runnable = 0;
  };

  Slot* SlotOf(int32_t thread_id);
  Slot* FreeSlot();
  bool OpenEvent(Slot& slot, int32_t thread_id);
  void GiveUpPerf(const char* reason);
  void RestIfInKernel(Slot& slot, int64_t cpu_ns) const;
  bool AwaitSample(Slot& slot, bool is_on_core);
  std::string_view TakeLate(Slot& slot, const PythonPosition& python);
  std::string_view TakeFresh(Slot& slot, PythonPosition& python);

  void BeginStack(const abi::NativeRegisters& registers, abi::PythonKeys python, uint32_t flags);
  void PickWords(uint32_t bytes);
  void ReadOn(uint32_t until_bytes);
  std::string_view FinishStack();

  const ProcessMemory memory_;
  RecordSink& sink_;
  PerfAccess perf_ = PerfAccess::kUntried;
  uint32_t max_events_ = kMaxEvents;

  uint32_t tick_ = 0;
  int64_t tick_ns_ = 0;
  int64_t spare_bytes_;
  uint32_t arms_left_ = 0;  // These two are for this tick.
  uint32_t opens_left_ = 0;
  Turns python_turns_;
  Turns other_turns_;
  Slot slots_[kMaxEvents];
  // Hashes of the threads and PythonKeys::callers that have had a stack, as far as there is room.
  uint32_t known_callers_[512] = {};

  // The stack that is being taken.
  uint32_t stacks_begun_ = 0;
  bool is_announced_ = false;  // The sink knows all the mappings that it points into.
  uint32_t word_count_ = 0;
  struct {
    abi::NativeStack head;
    abi::StackWord words[abi::kMaxStackWords];
  } stack_;
  uint64_t raw_[PerfEvent::kStackBytes / sizeof(uint64_t)];

  NativeMappings mappings_;
};

}  // namespace planetrace::stacks
