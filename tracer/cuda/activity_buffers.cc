#include "tracer/cuda/activity_buffers.h"

#include <sys/mman.h>

#include "tracer/agent/events.h"
#include "tracer/agent/system.h"
#include "tracer/cuda/activity_decoder.h"
#include "tracer/cuda/cupti_library.h"

namespace planetrace::agent {
namespace {

// CUPTI may hold one for each thread, so after the first few they are small: 24 MiB in all.
constexpr size_t kLargeBuffers = 12;
constexpr size_t kBudgetedBuffers = kLargeBuffers + 192;
constexpr size_t kBuffers = 4096;
constexpr uint32_t kTinyLoans = 8;
constexpr size_t kTinyLoanBytes = 8 << 10;

constexpr uint32_t kAvailable = 0;
constexpr uint32_t kUnwanted = ~0U;  // On loan, but to no capture.

struct Buffer {
  std::atomic<uint32_t> loan;  // Or else the number of the capture that it was lent in.
  std::atomic<uint8_t*> memory;
};

Buffer buffers[kBuffers];
std::atomic<uint32_t> current_loan{kUnwanted};
uint32_t last_loan;
std::atomic<uint32_t> loans_made;
std::atomic<bool> saw_foreign_buffer;

size_t SizeOfBuffer(size_t index) { return index < kLargeBuffers ? 1 << 20 : 64 << 10; }

void FreeIfAvailable(size_t index) {
  uint32_t available = kAvailable;
  if (buffers[index].memory == nullptr ||
      !buffers[index].loan.compare_exchange_strong(available, kUnwanted)) {
    return;
  }
  if (uint8_t* memory = buffers[index].memory.exchange(nullptr))
    munmap(memory, SizeOfBuffer(index));
  buffers[index].loan = kAvailable;
}

}  // namespace

void CUPTIAPI LendActivityBuffer(uint8_t** buffer, size_t* size, size_t* max_records) {
  const KeepErrno keep_errno;
  *buffer = nullptr;
  *size = *max_records = 0;
  // CUPTI counts what it drops for want of a buffer, but before 12.9 being refused one can crash
  // it.
  const size_t limit = cupti.version >= kCupti12_9 ? kBudgetedBuffers : kBuffers;
  const bool is_tiny = loans_made++ < kTinyLoans;
  for (size_t i = is_tiny ? kLargeBuffers : 0; i < limit; ++i) {
    uint32_t available = kAvailable;
    if (!buffers[i].loan.compare_exchange_strong(available, current_loan)) continue;
    if (buffers[i].memory == nullptr) {
      buffers[i].memory = static_cast<uint8_t*>(MapPrivate(SizeOfBuffer(i)));
    }
    *buffer = buffers[i].memory;
    if (*buffer != nullptr) {
      *size = is_tiny ? kTinyLoanBytes : SizeOfBuffer(i);
      return;
    }
    buffers[i].loan = kAvailable;
  }
}

void CUPTIAPI TakeActivityBufferBack(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer,
                                     size_t /*size*/, size_t valid_size) {
  const KeepErrno keep_errno;
  if (buffer == nullptr) return;
  for (size_t i = 0; i < kBuffers; ++i) {
    if (buffers[i].memory != buffer) continue;
    const bool is_wanted = buffers[i].loan == current_loan && current_loan != kUnwanted;
    if (is_wanted) DecodeActivityBuffer(buffer, valid_size);
    buffers[i].loan = kAvailable;
    if (!is_wanted) FreeIfAvailable(i);
    return;
  }
  saw_foreign_buffer = true;
  ReportLoss(
      "GPU events may be missing, because another profiler in the job is using CUPTI too: end it "
      "and capture again");
}

void BeginLendingBuffers() {
  loans_made = 0;
  current_loan = ++last_loan;
}

void EndLendingBuffers() {
  current_loan = kUnwanted;
  for (size_t i = 0; i < kBuffers; ++i) FreeIfAvailable(i);
}

int BuffersOnLoan() {
  int count = 0;
  for (const Buffer& buffer : buffers) count += buffer.loan == current_loan ? 1 : 0;
  return count;
}

bool SawForeignBuffer() { return saw_foreign_buffer; }

// Those on loan stay mapped, since the child's copy of CUPTI may touch them as it exits.
void ResetBuffersAfterFork() {
  if (last_loan != 0) EndLendingBuffers();
}

}  // namespace planetrace::agent
