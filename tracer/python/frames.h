// The readers of tracer/stacks/, in the terms of code that calls into the interpreter: pointers,
// and the names that --python gives to functions.
#pragma once

#include <span>

#include "tracer/python/interpreter.h"
#include "tracer/stacks/python_frames.h"
#include "tracer/stacks/python_threads.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

using FunctionName = char[1024];

class FrameReader {
 public:
  // Without the GIL anything may be freed at any time, so the kernel does the reading: what comes
  // back may be stale, but a bad address is only an error.
  enum class Gil { kHeld, kNotHeld };
  explicit FrameReader(Gil gil)
      : gil_(gil),
        memory_(gil == Gil::kHeld ? stacks::ProcessMemory::Unchecked()
                                  : stacks::ProcessMemory::OfThisProcess()) {}
  // Without the GIL, and for one stack only.
  explicit FrameReader(stacks::ProcessMemory::Cache& cache)
      : gil_(Gil::kNotHeld), memory_(stacks::ProcessMemory::OfThisProcess().With(cache)) {}

  bool holds_gil() const { return gil_ == Gil::kHeld; }

  // Zero where it cannot be read.
  template <typename Value = const void*>
  Value Field(const void* structure, int offset) const {
    if (structure == nullptr) return Value{};
    return memory_.Get<Value>(reinterpret_cast<uintptr_t>(structure) + offset);
  }

  // Calls `visit(thread)` for each of the main interpreter's, the newest first. False if it missed
  // some because the list changed, which a native thread can make it do without the GIL.
  template <typename Visitor>
  bool ForEachThread(Visitor&& visit) const {
    const uintptr_t interpreter = stacks::MainInterpreterOf(memory_, python);
    return interpreter == 0 ||
           stacks::ForEachThreadState(memory_, python.layout, interpreter,
                                      [&](uintptr_t state, const stacks::ThreadStateCopy&) {
                                        visit(reinterpret_cast<PyThreadState*>(state));
                                        return true;
                                      });
  }

  // Calls `visit(frame, code)` for each frame of Python code among the thread's innermost `limit`,
  // from the innermost outwards, for as long as that returns true.
  template <typename Visitor>
  void ForEachFrame(const PyThreadState* thread, size_t limit, Visitor&& visit) const {
    stacks::ThreadStateCopy state(python.layout);
    if (!state.Read(memory_, reinterpret_cast<uintptr_t>(thread))) return;
    stacks::ForEachFrame(memory_, python, stacks::TopFrameOf(memory_, python.layout, state), limit,
                         [&](uintptr_t frame, uintptr_t code) {
                           return visit(reinterpret_cast<const void*>(frame),
                                        reinterpret_cast<const void*>(code));
                         });
  }

  // The frame's first argument or variable.
  const void* FirstLocalOf(const void* frame) const;

  // The kernel's id, or 0.
  uint32_t ThreadIdOf(const PyThreadState* thread) const;

  struct Stack {
    std::span<const void*> codes;  // The innermost first.
    const void* outermost_frame;
  };
  // Fills the start of `codes`.
  Stack StackOf(const PyThreadState* thread, std::span<const void*> codes) const;
  // "/path/file.py:12 Class.function".
  void NameOf(const void* code, FunctionName& name) const;

 private:
  Gil gil_;
  stacks::ProcessMemory memory_;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
