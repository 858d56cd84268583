#include "tracer/cuda/activity_buffers.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "tracer/agent/events.h"
#include "tracer/agent/system.h"
#include "tracer/cuda/activity_decoder.h"
#include "tracer/cuda/cupti_library.h"

namespace planetrace::agent {
namespace {

// CUPTI may hold a buffer for each thread, so only the first few are large. The budget is 24 MiB.
constexpr size_t kLargeBuffers = 12;
constexpr size_t kBudgetedBuffers = kLargeBuffers + 192;
constexpr size_t kBuffers = 4096;
constexpr size_t kLargeBufferBytes = 1 << 20;
constexpr size_t kSmallBufferBytes = 64 << 10;
constexpr size_t kSmallestLoanBytes = 8 << 10;
// How long a buffer should take to fill.
constexpr int64_t kFillMs = 50;

constexpr uint64_t kAvailable = 0;
constexpr uint64_t kBeingUnmapped = UINT64_MAX;
constexpr uint64_t kNotLending = UINT64_MAX;  // For first_decoded_loan.

struct ActivityBuffer {
  std::atomic<uint64_t> loan;  // The loan's number, kAvailable or kBeingUnmapped.
  std::atomic<uint8_t*> memory;
  std::atomic<int64_t> lent_at_ms;
};

ActivityBuffer buffers[kBuffers];
std::atomic<uint64_t> newest_loan;
std::atomic<uint64_t> first_decoded_loan{kNotLending};
std::atomic<size_t> bytes_per_fill_time;
std::atomic<bool> saw_foreign_buffer;

size_t SizeOfBuffer(size_t index) {
  return index < kLargeBuffers ? kLargeBufferBytes : kSmallBufferBytes;
}

void UnmapIfAvailable(size_t index) {
  ActivityBuffer& buffer = buffers[index];
  uint64_t available = kAvailable;
  if (buffer.memory == nullptr || !buffer.loan.compare_exchange_strong(available, kBeingUnmapped)) {
    return;
  }
  if (uint8_t* memory = buffer.memory.exchange(nullptr)) munmap(memory, SizeOfBuffer(index));
  buffer.loan = kAvailable;
}

// The estimate rises at once, and falls by half with each slower buffer.
void UpdateFillRate(size_t filled_bytes, int64_t loan_ms) {
  bytes_per_fill_time =
      std::max<size_t>(filled_bytes * kFillMs / (loan_ms + 1), bytes_per_fill_time / 2);
}

// A job that is far ahead of its GPU fills buffers that do not come back yet. So the size also
// doubles with every eight that are out, or small loans would use up the buffers.
size_t SizeOfNextLoan() {
  const auto is_out = [](const ActivityBuffer& buffer) { return buffer.loan != kAvailable; };
  const size_t out = std::count_if(buffers, buffers + kBudgetedBuffers, is_out);
  const size_t size = std::max(std::bit_ceil(bytes_per_fill_time.load()),
                               kSmallestLoanBytes << std::min<size_t>(out / 8, 4));
  return size <= kSmallBufferBytes ? size : kLargeBufferBytes;
}

// Null if the buffer is out already, or there is no memory for it.
uint8_t* TryLending(size_t index, uint64_t loan) {
  ActivityBuffer& buffer = buffers[index];
  uint64_t available = kAvailable;
  if (!buffer.loan.compare_exchange_strong(available, loan)) return nullptr;
  uint8_t* memory = buffer.memory;
  if (memory == nullptr) memory = static_cast<uint8_t*>(MapPrivate(SizeOfBuffer(index)));
  buffer.memory = memory;
  buffer.lent_at_ms = NowMs();
  if (memory == nullptr) buffer.loan = kAvailable;
  return memory;
}

}  // namespace

void CUPTIAPI LendActivityBuffer(uint8_t** buffer, size_t* size, size_t* max_records) {
  const KeepErrno keep_errno;
  *buffer = nullptr;
  *size = *max_records = 0;
  // CUPTI counts the records that it drops for want of a buffer. Before 12.9 a refusal can crash
  // it, so those releases may go over the budget.
  const size_t limit = cupti.version >= kCupti12_9 ? kBudgetedBuffers : kBuffers;
  const size_t wanted_bytes = SizeOfNextLoan();
  const size_t first = wanted_bytes > kSmallBufferBytes ? 0 : kLargeBuffers;
  const uint64_t loan = ++newest_loan;
  for (size_t i = first; i < limit && *buffer == nullptr; ++i) {
    *buffer = TryLending(i, loan);
    if (*buffer != nullptr) *size = std::min(wanted_bytes, SizeOfBuffer(i));
  }
}

void CUPTIAPI TakeActivityBufferBack(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer,
                                     size_t /*size*/, size_t valid_size) {
  const KeepErrno keep_errno;
  if (buffer == nullptr) return;
  for (size_t i = 0; i < kBuffers; ++i) {
    if (buffers[i].memory != buffer) continue;
    const bool is_wanted = buffers[i].loan >= first_decoded_loan;
    if (is_wanted) {
      UpdateFillRate(valid_size, NowMs() - buffers[i].lent_at_ms);
      DecodeActivityBuffer(buffer, valid_size);
    }
    buffers[i].loan = kAvailable;
    if (!is_wanted) UnmapIfAvailable(i);
    return;
  }
  saw_foreign_buffer = true;
  ReportLoss(
      Source::kCupti,
      "GPU events may be missing, because another profiler in the job is using CUPTI too: end it "
      "and capture again");
}

void BeginLendingBuffers() {
  bytes_per_fill_time = 0;
  first_decoded_loan = newest_loan + 1;
}

void EndLendingBuffers() {
  first_decoded_loan = kNotLending;
  for (size_t i = 0; i < kBuffers; ++i) UnmapIfAvailable(i);
}

uint64_t NewestLoan() { return newest_loan; }

int BuffersOnLoan(uint64_t newest) {
  const uint64_t oldest = first_decoded_loan;
  return static_cast<int>(std::ranges::count_if(buffers, [&](const ActivityBuffer& buffer) {
    const uint64_t loan = buffer.loan;
    return loan >= oldest && loan <= newest;
  }));
}

bool SawForeignBuffer() { return saw_foreign_buffer; }

// Those on loan stay mapped, since the child's copy of CUPTI may touch them as it exits.
void ResetBuffersAfterFork() {
  if (newest_loan != 0 || first_decoded_loan != kNotLending) EndLendingBuffers();
}

}  // namespace planetrace::agent
