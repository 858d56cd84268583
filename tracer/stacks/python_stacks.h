// Reads a CPython's threads and stacks from its memory. That runs none of its code and takes none
// of its locks, so it works while a thread holds the GIL for good, and on another process.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "tracer/abi/stack_records.h"
#include "tracer/stacks/process_memory.h"
#include "tracer/stacks/python_threads.h"
#include "tracer/stacks/record_sink.h"

namespace planetrace::stacks {

class PythonStacks {
 public:
  using Support = PythonSupport;
  struct Stack {
    std::span<const abi::PythonFrame> frames;  // The innermost first. Valid until the next Read.
    bool lacks_outer_frames = false;
  };

  PythonStacks(ProcessMemory memory, RecordSink& sink) : memory_(memory), sink_(sink) {}
  PythonStacks(const PythonStacks&) = delete;
  PythonStacks& operator=(const PythonStacks&) = delete;
  ~PythonStacks();

  // May be called again while it gives kAbsent. For kUnsupported it has told the sink why.
  Support Attach(const SymbolSource& symbols);

  // Learns which threads there are now, and writes the names that Python has given to them.
  void BeginTick();
  // Thread ids are as the process itself sees them. 0 if the GIL is free. A subinterpreter may
  // have a GIL of its own: `futex`, on which a thread waits, picks that one.
  uint32_t GilHolder(uintptr_t futex = 0);
  // Whether a thread that sleeps on this futex waits for the GIL.
  bool IsGilFutex(uintptr_t address) const;

  enum class Failure { kNone, kTorn, kNoRoom };
  // Writes a kPythonFunction for each function that the sink has not had. A thread that runs no
  // Python has no frames.
  Failure Read(uint32_t thread_id, Stack& stack);

 private:
  struct Readers;

  // False, with a remark, if the interpreter has started and is not laid out as expected.
  bool ConfirmLayout();
  // False if no thread has to go without a stack.
  bool RemarkOnThreads();
  Failure ReadKnownStates(uint32_t thread_id, Stack& stack);
  Failure AppendStackOf(const PythonThreads::State& state, Stack& stack);
  void Detach();

  ProcessMemory memory_;
  RecordSink& sink_;
  Support support_ = Support::kAbsent;
  Readers* readers_ = nullptr;  // Only while `support_` is kSupported.
};

}  // namespace planetrace::stacks
