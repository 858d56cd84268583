#include "tracer/agent/region.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <new>

#include "tracer/abi/gpu_records.h"
#include "tracer/agent/system.h"

namespace planetrace::agent {
namespace {

// The Region itself lives in private pages in front of the shared ones. Any page size divides this.
constexpr size_t kPrivateBytes = 576 << 10;
static_assert(sizeof(Region) <= kPrivateBytes);

// A forked child goes on from its parent's numbers, since it inherits the handles and cached ids
// that hold them. Only the control thread uses these.
constexpr uint32_t kGenerations = (1 << 23) - 1;
// A range's id has the generation above its 40 low bits, and must not look like a collective's.
static_assert(uint64_t{kGenerations} << 40 < abi::kCollectiveRangeBit);
uint32_t last_generation;
uint32_t last_region_epoch;

}  // namespace

Region::Region(char* shared, uint32_t buffer_bytes, uint32_t shared_bytes, bool tags_levels)
    : shared_(shared),
      shared_bytes_(shared_bytes),
      layout_(buffer_bytes),
      tags_levels_(tags_levels),
      generation_(last_generation = last_generation % kGenerations + 1),
      first_epoch_(++last_region_epoch),
      epoch_(first_epoch_),
      names_(shared + layout_.names_at, layout_.names_bytes) {}

Region* Region::Map(int memfd, const Options& options) {
  struct stat file {};
  if (fstat(memfd, &file) != 0) return nullptr;
  const int64_t buffer_bytes = options.buffer_bytes != 0 ? options.buffer_bytes : file.st_size;
  if (buffer_bytes < abi::kMinBufferBytes || buffer_bytes > abi::kMaxBufferBytes ||
      buffer_bytes > file.st_size ||
      (buffer_bytes < file.st_size && buffer_bytes % alignof(abi::Header) != 0)) {
    errno = EINVAL;
    return nullptr;
  }
  constexpr int64_t kAccountsBytes = abi::kMaxAccounts * sizeof(abi::Header);
  const size_t bytes = std::min<int64_t>(file.st_size, buffer_bytes + kAccountsBytes);
  auto* memory = static_cast<char*>(MapPrivate(kPrivateBytes + bytes));
  if (memory == nullptr) return nullptr;
  madvise(memory, kPrivateBytes + bytes, MADV_DONTFORK);
  char* shared = memory + kPrivateBytes;
  const auto map = [&](size_t size, int flags) {
    const int all_flags = MAP_SHARED | MAP_FIXED | flags;
    return mmap(shared, size, PROT_READ | PROT_WRITE, all_flags, memfd, 0) != MAP_FAILED;
  };
  // Most accounts are never used, so only the buffer is populated.
  if (!map(bytes, 0) || (options.populate && !map(buffer_bytes, MAP_POPULATE))) {
    const KeepErrno keep_errno;
    munmap(memory, kPrivateBytes + bytes);
    return nullptr;
  }
  madvise(shared, bytes, MADV_DONTFORK);
  return new (memory) Region(shared, buffer_bytes, bytes, options.tags_levels);
}

void Region::Detach() {
  // On failure the shared pages stay, which is as safe.
  (void)mmap(shared_, shared_bytes_, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
}

void Region::Unmap() { munmap(this, kPrivateBytes + shared_bytes_); }

void Region::AdvanceEpoch() { epoch_ = ++last_region_epoch; }

abi::Header* Region::FindAccount(int64_t number) const {
  const auto count =
      static_cast<int64_t>((shared_bytes_ - layout_.total_bytes) / sizeof(abi::Header));
  if (number < 0 || number >= count) return nullptr;
  return reinterpret_cast<abi::Header*>(shared_ + layout_.total_bytes) + number;
}

uint32_t Region::ClaimAmong(uint32_t first, uint32_t count, std::atomic<uint32_t>& cursor) const {
  uint32_t at = cursor.load(std::memory_order_relaxed);
  for (uint32_t tries = 0; tries < count; ++tries, ++at) {
    if (at >= count) at = 0;
    std::atomic<abi::ChunkState>& state = chunk_header(first + at).state;
    abi::ChunkState seen = state.load(std::memory_order_relaxed);
    if (seen == abi::ChunkState::kFree &&
        state.compare_exchange_strong(seen, abi::ChunkState::kClaimed, std::memory_order_acquire)) {
      cursor.store(at + 1, std::memory_order_relaxed);
      header().free_chunks.fetch_sub(1, std::memory_order_relaxed);
      return first + at;
    }
  }
  return kNoChunk;
}

uint32_t Region::ClaimChunk(size_t bytes, bool prefer_large) {
  if (header().free_chunks.load(std::memory_order_relaxed) <= 0) return kNoChunk;
  const uint32_t small = layout_.small_chunks;
  const auto claim = [&](bool large) {
    if (large) return ClaimAmong(small, layout_.chunks - small, large_cursor_);
    return bytes <= abi::kSmallChunkBytes ? ClaimAmong(0, small, small_cursor_) : kNoChunk;
  };
  const uint32_t chunk = claim(prefer_large);
  return chunk != kNoChunk ? chunk : claim(!prefer_large);
}

void Region::UnclaimChunk(uint32_t chunk) const {
  chunk_header(chunk).state = abi::ChunkState::kFree;
  ++header().free_chunks;
}

void Region::RingDoorbell() const {
  std::atomic<uint32_t>& doorbell = header().doorbell;
  if (doorbell.load() == 0 || doorbell.exchange(0) == 0) return;
  const KeepErrno keep_errno;
  syscall(SYS_futex, &doorbell, FUTEX_WAKE, INT_MAX);
}

}  // namespace planetrace::agent
