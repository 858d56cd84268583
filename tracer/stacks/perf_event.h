// Asks the kernel for a running thread's registers and stack, once for each call of Arm.
//
// The event is a timer on the thread's own CPU clock with the shortest period that the kernel has.
// So it fires within microseconds if the thread is on a core, and else just after the thread gets
// one. It sends no signal and interrupts no system call.
#pragma once

#include <cstdint>
#include <optional>

#include "tracer/abi/native_stack.h"

struct perf_event_mmap_page;

namespace planetrace::stacks {

class PerfEvent {
 public:
  // With a sample's other fields, this fits a ring of 32 KiB.
  static constexpr uint32_t kStackBytes = (32 << 10) - 256;
  static constexpr int64_t kPeriodNs = 10'000;

  struct Sample {
    abi::NativeRegisters registers;
    uint32_t stack_bytes;
    // The thread's CPU time from Arm until the sample. Without `in_kernel` the timer passes over
    // kernel code, and interrupts it in vain once a period.
    int64_t cpu_ns;
  };

  PerfEvent() = default;
  PerfEvent(const PerfEvent&) = delete;
  PerfEvent& operator=(const PerfEvent&) = delete;
  ~PerfEvent() { Close(); }

  // These two return 0 or an errno. `in_kernel` lets it fire in system calls too, which takes a
  // privilege. The ring counts as locked memory.
  int Open(int32_t thread_id, bool in_kernel);
  int MapRing();
  void Close();

  // Not while it is armed. Returns whether the thread is on a core.
  bool Arm();
  // From Arm until TakeSample or Cancel.
  bool is_armed() const { return is_armed_; }
  bool HasFired() const;
  // Once it has fired. `stack` has room for kStackBytes, or is null if they are not wanted.
  std::optional<Sample> TakeSample(void* stack);
  // Discards any sample, and returns the thread's CPU time since Arm.
  int64_t Cancel();
  // The thread's CPU time since Arm, if it has not fired.
  int64_t ArmedCpuNs() const;

 private:
  void CopyFromRing(uint64_t position, void* to, size_t size) const;

  int fd_ = -1;
  perf_event_mmap_page* ring_ = nullptr;
  bool is_armed_ = false;
  // The kernel still allows one sample, since the last was cancelled before it came.
  bool has_allowance_ = false;
  uint64_t count_at_arm_ = 0;
};

}  // namespace planetrace::stacks
