// Samples the threads of one process: at each tick, what each is doing and where. It sends no
// signal and stops no thread. The agent runs one for its own process, and the daemon one for each
// process that has no agent.
//
//   Sampler sampler(memory, proc_fd, pid, symbols, sink);
//   sampler.SetRate(100);
//   while (sampler.Tick()) SleepFor(sampler.NsUntilTick());
#pragma once

#include <cstdint>
#include <optional>

#include "tracer/stacks/native_stacks.h"
#include "tracer/stacks/process_memory.h"
#include "tracer/stacks/python_stacks.h"
#include "tracer/stacks/record_sink.h"
#include "tracer/stacks/sample_writer.h"
#include "tracer/stacks/thread_files.h"
#include "tracer/stacks/thread_table.h"
#include "tracer/stacks/tick_schedule.h"

namespace planetrace::stacks {

// The agent's threads have this name, and are not sampled.
inline constexpr char kAgentThreadName[] = "planetrace";

// One thread at a time may use it. It is large, so it does not belong on a stack.
class Sampler {
 public:
  // `proc_fd` is the process's open folder in /proc, and `pid` its id, both as the caller sees it.
  // All arguments stay the caller's, and must outlive the sampler.
  Sampler(ProcessMemory memory, int proc_fd, int32_t pid, const SymbolSource& symbols,
          RecordSink& sink);
  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;

  // Ticks a second. It takes fewer where they would cost too much CPU, and tells the sink so.
  void SetRate(uint32_t hz);
  // How many descriptors it may keep open between ticks. With fewer, a tick costs more.
  void LimitDescriptors(uint32_t count);
  // The first tick stands for one interval, but for no time before the sampler was made. This lets
  // it reach back to an earlier reading of CLOCK_MONOTONIC.
  void Backdate(int64_t ns) { now_ns_ = ns; }

  // Looks at the threads and writes what has changed, as of when the tick was due. False once the
  // process has ended.
  bool Tick();
  // The same for the edge of a window: it may come at any time, counts as of now, and puts off no
  // thread to keep within the budget.
  bool TickAtEdge();
  // Zero or less if a tick is due.
  int64_t NsUntilTick() const;
  // Whether any of the process's own threads has run in the last second, as far as ticks have seen.
  bool JobHasRunLately() const { return now_ns_ < job_is_active_until_ns_; }

 private:
  bool Tick(std::optional<int64_t> due_ns);
  void AttachToPython();
  // These return false if a record found no room.
  bool SampleAllThreads();
  bool SampleQuietThreads();
  bool SampleIfChanged(SampledThread& thread);
  bool SampleThread(SampledThread& thread);
  bool UpdateName(SampledThread& thread);
  bool WriteTick();

  bool IsQuiet(const SampledThread& thread) const;
  bool MayNeedSample(const SampledThread& thread) const;
  Observation Observe(SampledThread& thread);
  void ReadStacks(const SampledThread& thread, Observation& seen);
  void AddNativeStack(SampledThread& thread, Observation& seen);
  int32_t PerfIdOf(const SampledThread& thread) const;
  abi::Activity RunningOrWaiting(SampledThread& thread, std::optional<int64_t> progress_before,
                                 std::optional<int64_t> progress_after);
  void MakeRemarks();

  const int32_t pid_;
  const SymbolSource& symbols_;
  SampleWriter writer_;
  ThreadFiles files_;
  ThreadTable table_;
  TickSchedule schedule_;
  PythonStacks python_;
  NativeStacks native_;
  const bool is_this_process_;
  PythonStacks::Support python_support_ = PythonStacks::Support::kAbsent;
  int64_t attach_due_ns_ = 0;
  bool names_tell_agent_threads_ = true;

  // Of the present tick.
  int64_t now_ns_;
  int64_t span_ns_ = 0;            // Since the one before.
  int64_t own_cpu_ns_ = 0;         // The calling thread's clock.
  int64_t own_advance_ns_ = 0;     // Of that clock, since the one before.
  std::optional<int64_t> due_ns_;  // Empty at the edge of a window.
  TickSchedule::CpuUse use_;

  size_t next_quiet_ = 0;  // The place in the table at which the allowance last ran out.
  bool has_put_off_quiet_ = false;
  bool has_written_start_ = false;
  bool has_written_tick_ = false;
  uint32_t missed_ticks_ = 0;
  int64_t contended_until_ns_ = 0;
  int64_t job_is_active_until_ns_ = 0;
  bool has_remarked_overflow_ = false;

  // A sample's frames, kept here while they are read again around its native stack.
  abi::PythonFrame kept_frames_[abi::kMaxPythonFrames];
};

}  // namespace planetrace::stacks
