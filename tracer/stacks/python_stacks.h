// Reads a CPython's threads and stacks from its memory. That runs none of its code and takes none
// of its locks, so it works while a thread holds the GIL for good, and on another process.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "tracer/abi/stack_records.h"
#include "tracer/stacks/process_memory.h"
#include "tracer/stacks/record_sink.h"

namespace planetrace::stacks {

// Finds what the process's interpreter exports.
class SymbolSource {
 public:
  // In that process. 0 if there is no such symbol.
  virtual uintptr_t AddressOf(const char* name) const = 0;

 protected:
  ~SymbolSource() = default;
};

class PythonStacks {
 public:
  enum class Support { kAbsent, kUnsupported, kSupported };
  struct Stack {
    std::span<const abi::PythonFrame> frames;  // The innermost first. Valid until the next Read.
    bool lacks_outer_frames = false;
  };

  PythonStacks(ProcessMemory memory, RecordSink& sink);

  // May be called again while it gives kAbsent. For kUnsupported it has told the sink why.
  Support Attach(const SymbolSource& symbols);

  // Learns which threads there are now, and writes the names that Python has given to them.
  void BeginTick();
  // Thread ids are as the process itself sees them. 0 if the GIL is free.
  uint32_t GilHolder();
  // Whether a thread that sleeps on this futex waits for the GIL.
  bool IsGilFutex(uintptr_t address) const;

  enum class Failure { kNone, kTorn, kNoRoom };
  // Writes a kPythonFunction for each function that the sink has not had. A thread that runs no
  // Python has no frames.
  Failure Read(uint32_t thread_id, Stack& stack);
};

}  // namespace planetrace::stacks
