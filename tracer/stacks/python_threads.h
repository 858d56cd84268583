// Keeps track of a CPython's thread states, of the kernel's thread that each belongs to, and of who
// holds the GIL.
#pragma once

#include <span>

#include "tracer/stacks/python_layout.h"

namespace planetrace::stacks {

// A copy of one PyThreadState.
class ThreadStateCopy {
 public:
  explicit ThreadStateCopy(const PythonLayout& layout) : fields_(layout.thread) {}
  bool Read(ProcessMemory memory, uintptr_t address);

  uintptr_t previous() const { return FieldIn(bytes_, 0); }
  uintptr_t next() const { return FieldIn(bytes_, 8); }
  uintptr_t interpreter() const { return FieldIn(bytes_, 16); }
  uint64_t serial() const { return FieldIn(bytes_, fields_.serial); }
  uintptr_t pthread() const { return FieldIn(bytes_, fields_.pthread); }
  uintptr_t At(int offset) const { return FieldIn(bytes_, offset); }

 private:
  const PythonLayout::Thread& fields_;
  char bytes_[PythonLayout::kMostStateBytes];
};

// The kernel's id of the thread that a state belongs to, as the process itself sees it. 0 if that
// thread has not started yet, or cannot be told.
uint32_t ThreadIdOf(ProcessMemory memory, const PythonLayout& layout, const ThreadStateCopy& state);

// The thread's innermost frame, or 0.
inline uintptr_t TopFrameOf(ProcessMemory memory, const PythonLayout& layout,
                            const ThreadStateCopy& state) {
  if (layout.thread.c_frame == 0) return state.At(layout.thread.top_frame);
  return memory.Get(state.At(layout.thread.c_frame) + layout.thread.top_frame);
}

// A list that is read while it changes may seem to loop.
inline constexpr int kMostThreadStates = 1 << 16;

// Calls `visit(address, state)` for each of an interpreter's thread states, the newest first, for
// as long as that returns true. Each link is checked both ways. False if the list changed under it,
// and it is then worth another try.
template <typename Visitor>
bool ForEachThreadState(ProcessMemory memory, const PythonLayout& layout, uintptr_t interpreter,
                        Visitor&& visit) {
  ThreadStateCopy state(layout);
  uintptr_t previous = 0;
  uintptr_t address = memory.Get(interpreter + layout.interpreter.threads);
  for (int count = 0; address != 0; ++count) {
    if (count == kMostThreadStates || !state.Read(memory, address) ||
        state.previous() != previous || state.interpreter() != interpreter) {
      return false;
    }
    if (!visit(address, state)) break;
    previous = address;
    address = state.next();
  }
  return true;
}

class PythonThreads {
 public:
  // A thread has one for each interpreter that it has entered. It may have been freed since.
  struct State {
    uintptr_t address;
    uintptr_t interpreter;
    uint64_t serial;  // Tells it from an earlier state at the same address.
    uintptr_t pthread;
    uint32_t thread_id;  // 0 until its thread has started.
    bool is_listed;      // The listing that is under way has met it.
    // For PythonThreadNames.
    uint8_t name_tries;
    uint64_t name_checksum;
  };
  static constexpr size_t kMostStates = 8192;

  PythonThreads(ProcessMemory memory, const PythonRuntime& runtime)
      : memory_(memory), runtime_(runtime), layout_(runtime.layout) {}

  // Learns of new states. They are at the front of CPython's lists, so this costs the same however
  // many old ones there are. False if nothing has changed.
  bool Update();
  // Has the next Update go through all states, and forget those that are gone.
  void ListAllNextTime() { must_list_all_ = true; }

  std::span<State> states() { return {states_, state_count_}; }
  bool has_too_many() const { return state_count_ == kMostStates; }
  // 0 before the interpreter has started, and after it has ended.
  uintptr_t main_interpreter() const { return main_interpreter_; }

  // The GIL that this address is part of, or 0.
  uintptr_t GilAround(uintptr_t address) const;
  // Of the main interpreter's GIL, if `gil` is 0.
  uint32_t GilHolder(uintptr_t gil);

 private:
  static constexpr size_t kMostInterpreters = 64;

  State* PlaceOf(uintptr_t address);
  // True if it was known already.
  bool Learn(uintptr_t address, const ThreadStateCopy& state);
  bool ListStates(uintptr_t interpreter, bool all);

  ProcessMemory memory_;
  const PythonRuntime& runtime_;
  const PythonLayout& layout_;
  bool must_list_all_ = true;
  bool has_changed_ = false;
  uintptr_t main_interpreter_ = 0;
  size_t gil_count_ = 0;
  size_t state_count_ = 0;
  uintptr_t gils_[kMostInterpreters];  // The main interpreter's is the last.
  State states_[kMostStates];          // By address.
};

}  // namespace planetrace::stacks
