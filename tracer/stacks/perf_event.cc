#include "tracer/stacks/perf_event.h"

#include <asm/perf_regs.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

namespace planetrace::stacks {
namespace {

// The kernel writes the registers that were asked for in the order of their numbers.
#if defined(__x86_64__)
constexpr uint64_t kPerfRegisterMask =
    1 << PERF_REG_X86_BX | 1 << PERF_REG_X86_BP | 1 << PERF_REG_X86_SP | 1 << PERF_REG_X86_IP;
struct PerfRegisters {
  uint64_t other, fp, sp, pc;
};
#elif defined(__aarch64__)
constexpr uint64_t kPerfRegisterMask = 1ULL << PERF_REG_ARM64_X29 | 1ULL << PERF_REG_ARM64_LR |
                                       1ULL << PERF_REG_ARM64_SP | 1ULL << PERF_REG_ARM64_PC;
struct PerfRegisters {
  uint64_t fp, other, sp, pc;
};
#else
constexpr uint64_t kPerfRegisterMask = 0;  // The kernel refuses such an event.
struct PerfRegisters {
  uint64_t fp, other, sp, pc;
};
#endif

// A PERF_RECORD_SAMPLE begins like this. The stack follows, and then how much of it is valid.
struct PerfSampleHead {
  perf_event_header header;
  uint64_t count;
  uint64_t registers_abi;
  PerfRegisters registers;
  uint64_t stack_bytes;
};

// A ring is one page of control fields, and then a power of two of pages.
size_t RingDataBytes() { return std::max<size_t>(32 << 10, getpagesize()); }
size_t RingBytes() { return getpagesize() + RingDataBytes(); }

}  // namespace

// Descriptors do not go through libc here, where another preloaded library would take them for the
// job's.
int PerfEvent::Open(int32_t thread_id, bool in_kernel) {
  perf_event_attr attributes{};
  attributes.size = PERF_ATTR_SIZE_VER5;
  attributes.type = PERF_TYPE_SOFTWARE;
  attributes.config = PERF_COUNT_SW_CPU_CLOCK;
  attributes.sample_period = kPeriodNs;
  attributes.sample_type = PERF_SAMPLE_READ | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER;
  attributes.sample_regs_user = kPerfRegisterMask;
  attributes.sample_stack_user = kStackBytes;
  attributes.disabled = 1;
  attributes.exclude_kernel = in_kernel ? 0 : 1;
  attributes.exclude_hv = 1;
  fd_ = static_cast<int>(
      syscall(SYS_perf_event_open, &attributes, thread_id, -1, -1, PERF_FLAG_FD_CLOEXEC));
  return fd_ < 0 ? errno : 0;
}

int PerfEvent::MapRing() {
  const long ring =
      syscall(SYS_mmap, nullptr, RingBytes(), PROT_READ | PROT_WRITE, MAP_SHARED, fd_, off_t{0});
  if (ring == -1) return errno;
  ring_ = reinterpret_cast<perf_event_mmap_page*>(ring);
  return 0;
}

void PerfEvent::Close() {
  if (ring_ != nullptr) syscall(SYS_munmap, ring_, RingBytes());
  if (fd_ >= 0) syscall(SYS_close, fd_);
  ring_ = nullptr;
  fd_ = -1;
  is_armed_ = has_allowance_ = false;
  count_at_arm_ = 0;
}

bool PerfEvent::Arm() {
  // The kernel updates the control page whenever it puts the event on a core.
  const uint32_t updates = __atomic_load_n(&ring_->lock, __ATOMIC_ACQUIRE);
  // A refresh adds to the samples that are allowed before the event disables itself.
  const bool has_allowance = std::exchange(has_allowance_, false);
  is_armed_ = has_allowance ? syscall(SYS_ioctl, fd_, PERF_EVENT_IOC_ENABLE, 0L) == 0
                            : syscall(SYS_ioctl, fd_, PERF_EVENT_IOC_REFRESH, 1L) == 0;
  return __atomic_load_n(&ring_->lock, __ATOMIC_ACQUIRE) != updates;
}

// The kernel may write records of other types too, as when it throttles an event.
bool PerfEvent::HasFired() const {
  return __atomic_load_n(&ring_->data_head, __ATOMIC_ACQUIRE) - ring_->data_tail >=
         sizeof(PerfSampleHead) + kStackBytes;
}

void PerfEvent::CopyFromRing(uint64_t position, void* to, size_t size) const {
  const char* data = reinterpret_cast<const char*>(ring_) + getpagesize();
  const size_t offset = position % RingDataBytes();
  const size_t before_wrap = std::min(size, RingDataBytes() - offset);
  memcpy(to, data + offset, before_wrap);
  memcpy(static_cast<char*>(to) + before_wrap, data, size - before_wrap);
}

std::optional<PerfEvent::Sample> PerfEvent::TakeSample(void* stack) {
  std::optional<Sample> sample;
  const uint64_t end = __atomic_load_n(&ring_->data_head, __ATOMIC_ACQUIRE);
  PerfSampleHead head{};
  for (uint64_t at = ring_->data_tail; at < end; at += std::max<size_t>(head.header.size, 8)) {
    CopyFromRing(at, &head, sizeof head);
    if (head.header.type != PERF_RECORD_SAMPLE) continue;
    const auto cpu_ns = static_cast<int64_t>(head.count - std::exchange(count_at_arm_, head.count));
    if (head.registers_abi != PERF_SAMPLE_REGS_ABI_64 || head.stack_bytes != kStackBytes) continue;
    uint64_t valid_bytes = 0;
    CopyFromRing(at + sizeof head + kStackBytes, &valid_bytes, sizeof valid_bytes);
    const PerfRegisters& registers = head.registers;
    sample = Sample{{registers.pc, registers.sp, registers.fp, registers.other},
                    static_cast<uint32_t>(std::min<uint64_t>(valid_bytes, kStackBytes)),
                    cpu_ns};
    if (stack != nullptr) CopyFromRing(at + sizeof head, stack, sample->stack_bytes);
  }
  __atomic_store_n(&ring_->data_tail, end, __ATOMIC_RELEASE);
  is_armed_ = false;
  return sample;
}

int64_t PerfEvent::ArmedCpuNs() const {
  uint64_t count = count_at_arm_;
  syscall(SYS_read, fd_, &count, sizeof count);
  return static_cast<int64_t>(count - count_at_arm_);
}

int64_t PerfEvent::Cancel() {
  syscall(SYS_ioctl, fd_, PERF_EVENT_IOC_DISABLE, 0L);
  // Only now is it settled whether the allowance was used. Enabling an event that has none would
  // let it fire without end, so any record at all counts as a use.
  has_allowance_ = __atomic_load_n(&ring_->data_head, __ATOMIC_ACQUIRE) == ring_->data_tail;
  const int64_t cpu_ns = ArmedCpuNs();
  const uint64_t count = count_at_arm_ + cpu_ns;
  TakeSample(nullptr);
  count_at_arm_ = count;
  return cpu_ns;
}

}  // namespace planetrace::stacks
