#include "server/agents/shared_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "server/agents/sealed_memory.h"
#include "server/agents/unused_pages.h"
#include "tracer/abi/ticks.h"

namespace planetrace {
namespace {

// A thread that ends while the buffer is full cannot say so, and stays on the books.
constexpr size_t kMaxWriters = 1 << 18;

}  // namespace

absl::StatusOr<std::unique_ptr<SharedBuffer>> SharedBuffer::Create(uint32_t bytes,
                                                                   abi::ClockKind clock,
                                                                   uint32_t accounts) {
  const size_t mapped_bytes = bytes + accounts * sizeof(abi::Header);
  UniqueFd fd = CreateSealedMemory(SharedMemoryName(getpid()).c_str(), mapped_bytes);
  if (!fd.valid()) return ErrnoError("cannot create shared memory");
  void* memory = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (memory == MAP_FAILED) return ErrnoError("cannot map shared memory");
  std::unique_ptr<SharedBuffer> buffer(
      new SharedBuffer(std::move(fd), static_cast<char*>(memory), bytes, mapped_bytes));
  abi::Header& header = buffer->untrusted_header();
  header.version = abi::kAbiVersion;
  header.clock = clock;
  header.wall_minus_monotonic_ns =
      abi::ReadClockNs(CLOCK_REALTIME) - abi::ReadClockNs(CLOCK_MONOTONIC);
  header.start_ticks = header.stop_ticks = UINT64_MAX;
  header.free_chunks = static_cast<int32_t>(buffer->layout_.chunks);
  return buffer;
}

SharedBuffer::SharedBuffer(UniqueFd fd, char* memory, uint32_t bytes, size_t mapped_bytes)
    : fd_(std::move(fd)),
      memory_(memory),
      mapped_bytes_(mapped_bytes),
      layout_(bytes),
      allowed_(bytes),
      is_withheld_(layout_.chunks),
      read_bytes_(layout_.chunks) {}

SharedBuffer::~SharedBuffer() { munmap(memory_, mapped_bytes_); }

abi::Header& SharedBuffer::OpenAccount(uint32_t index) const {
  auto* account = new (memory_ + layout_.total_bytes + index * sizeof(abi::Header)) abi::Header();
  account->start_ticks = account->stop_ticks = UINT64_MAX;
  return *account;
}

bool SharedBuffer::IsAllowed(uint32_t chunk) const {
  return chunk < layout_.small_chunks
             ? chunk < allowed_.small_chunks
             : chunk - layout_.small_chunks < allowed_.chunks - allowed_.small_chunks;
}

bool SharedBuffer::IsAllowedByte(uint32_t offset) const {
  const uint32_t small_at = layout_.ChunkAt(0);
  // The name table cannot shrink again, so in a buffer that does it takes only what names need.
  if (offset < small_at) return offset < layout_.names_at || !is_resizable_;
  return IsAllowed(offset < layout_.large_at ? (offset - small_at) / abi::kSmallChunkBytes
                                             : layout_.small_chunks + (offset - layout_.large_at) /
                                                                          abi::kLargeChunkBytes);
}

// The chunk is in kClaimed, where no thread of the job takes it.
void SharedBuffer::Withhold(uint32_t chunk) {
  is_withheld_[chunk] = true;
  const PageRange pages = UnusedPagesOf(layout_, is_withheld_, chunk, getpagesize());
  madvise(memory_ + pages.begin, pages.end - pages.begin, MADV_REMOVE);
}

void SharedBuffer::Allow(uint32_t bytes) {
  is_resizable_ = true;
  if (bytes == allowed_.total_bytes) return;
  allowed_ = abi::Layout(bytes);
  populated_bytes_ = 0;
  abi::Header& header = untrusted_header();
  for (uint32_t chunk = 0; chunk < layout_.chunks; ++chunk) {
    std::atomic<abi::ChunkState>& state = HeaderOf(chunk).state;
    if (abi::ChunkState free = abi::ChunkState::kFree;
        !IsAllowed(chunk) && state.compare_exchange_strong(free, abi::ChunkState::kClaimed)) {
      --header.free_chunks;
      Withhold(chunk);
    } else if (IsAllowed(chunk) && is_withheld_[chunk]) {
      is_withheld_[chunk] = false;
      state = abi::ChunkState::kFree;
      ++header.free_chunks;
    }
  }
}

void SharedBuffer::Populate(uint32_t bytes) {
  constexpr uint32_t kLeastPageBytes = 4096;
  // The agent may be writing already, and a read allocates a page of shared memory just as well.
  for (uint32_t done = 0; done < bytes && !is_populated(); populated_bytes_ += kLeastPageBytes) {
    if (!IsAllowedByte(populated_bytes_)) continue;
    std::atomic_ref(memory_[populated_bytes_]).load(std::memory_order_relaxed);
    done += kLeastPageBytes;
  }
}

absl::Status SharedBuffer::FindChunks() {
  found_.clear();
  for (uint32_t chunk = 0; chunk < layout_.chunks; ++chunk) {
    const abi::ChunkHeader& header = HeaderOf(chunk);
    const abi::ChunkState state = header.state.load(std::memory_order_acquire);
    if (state > abi::ChunkState::kSealedLast)
      return absl::DataLossError("a chunk in no known state");
    if (state < abi::ChunkState::kWriting ||
        (state == abi::ChunkState::kWriting && header.length == read_bytes_[chunk])) {
      continue;
    }
    found_.push_back({header.writer, header.sequence, chunk});
  }
  std::sort(found_.begin(), found_.end());
  return absl::OkStatus();
}

absl::Status SharedBuffer::DrainChunk(const Found& found, Drained& drained,
                                      const std::function<absl::Status(const Piece&)>& take) {
  abi::ChunkHeader& header = HeaderOf(found.chunk);
  // The state is read first: once it says sealed, the length is final.
  const abi::ChunkState state = header.state.load(std::memory_order_acquire);
  const uint32_t length = header.length.load(std::memory_order_acquire);
  uint32_t& read = read_bytes_[found.chunk];
  if (length < read || length > layout_.ChunkBytes(found.chunk)) {
    return absl::DataLossError("a chunk of an impossible length");
  }
  copy_.assign(memory_ + layout_.ChunkAt(found.chunk) + read, length - read);
  const Piece piece{found.writer, header.thread_id, copy_, state == abi::ChunkState::kSealedLast};
  read = length;
  if (state >= abi::ChunkState::kSealed) {
    read = 0;
    header.length.store(0, std::memory_order_relaxed);
    if (IsAllowed(found.chunk)) {
      header.state.store(abi::ChunkState::kFree, std::memory_order_release);
      untrusted_header().free_chunks.fetch_add(1, std::memory_order_relaxed);
    } else {
      header.state = abi::ChunkState::kClaimed;
      Withhold(found.chunk);
    }
    ++next_sequence_[found.writer];
    ++drained.freed_chunks;
  }
  if (piece.is_last) next_sequence_.erase(found.writer);
  ++drained.pieces;
  return take(piece);
}

absl::StatusOr<SharedBuffer::Drained> SharedBuffer::Drain(
    const std::function<absl::Status(const Piece&)>& take) {
  RETURN_IF_ERROR(FindChunks());
  Drained drained;
  for (const Found& found : found_) {
    if (next_sequence_[found.writer] != found.sequence) {
      drained.has_stranded_chunks = true;
      continue;
    }
    RETURN_IF_ERROR(DrainChunk(found, drained, take));
  }
  if (next_sequence_.size() > kMaxWriters) return absl::DataLossError("too many threads at once");
  return drained;
}

}  // namespace planetrace
