// Samples the threads of one process: at each tick, what each is doing and where. It sends no signal
// and stops no thread. The agent runs one for its own process, and the daemon one for each process
// that has no agent.
//
//   Sampler sampler(memory, proc_fd, pid, symbols, sink);
//   sampler.SetRate(100);
//   while (sampler.Tick()) SleepFor(sampler.NsUntilTick());
#pragma once

#include <cstdint>

#include "tracer/stacks/process_memory.h"
#include "tracer/stacks/python_stacks.h"
#include "tracer/stacks/record_sink.h"

namespace planetrace::stacks {

// One thread at a time may use it. It is large, so it does not belong on a stack.
class Sampler {
 public:
  // `proc_fd` is the process's open folder in /proc, and `pid` its id, both as the caller sees it.
  // All arguments stay the caller's, and must outlive the sampler.
  Sampler(ProcessMemory memory, int proc_fd, int32_t pid, const SymbolSource& symbols,
          RecordSink& sink);
  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;
  ~Sampler();

  // Ticks a second. It takes fewer where they would cost too much CPU, and tells the sink so.
  void SetRate(uint32_t hz);
  // How many descriptors it may keep open between ticks. With fewer, a tick costs more.
  void LimitDescriptors(uint32_t count);

  // Looks at the threads and writes what has changed. It may be called early, as at the edge of a
  // window. False once the process has ended.
  bool Tick();
  // Zero or less if a tick is due.
  int64_t NsUntilTick() const;
};

}  // namespace planetrace::stacks
