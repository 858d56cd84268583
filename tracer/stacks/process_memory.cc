#include "tracer/stacks/process_memory.h"

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace planetrace::stacks {
namespace {

size_t ReadOwnMemory(const iovec* local, const iovec* remote, size_t count) {
  // The thread's own id, since the process's stops working once its main thread has ended.
  const long bytes =
      syscall(SYS_process_vm_readv, syscall(SYS_gettid), local, count, remote, count, 0L);
  return bytes < 0 ? 0 : static_cast<size_t>(bytes);
}

}  // namespace

size_t ProcessMemory::ReadSome(uintptr_t address, void* to, size_t size) const {
  if (fd_ == kUnchecked) {
    if (address == 0) return 0;
    memcpy(to, reinterpret_cast<const void*>(address), size);
    return size;
  }
  if (fd_ == kThisProcess) {
    const iovec local{to, size};
    const iovec remote{reinterpret_cast<void*>(address), size};
    return ReadOwnMemory(&local, &remote, 1);
  }
  const long bytes = pread(fd_, to, size, static_cast<off_t>(address));
  return bytes < 0 ? 0 : static_cast<size_t>(bytes);
}

bool ProcessMemory::ReadCached(uintptr_t address, void* to, size_t size) const {
  const size_t offset = address % Cache::kBlockBytes;
  const uintptr_t block = address - offset;
  if (block == 0 || offset + size > Cache::kBlockBytes) return ReadSome(address, to, size) == size;
  const size_t slot = block / Cache::kBlockBytes % Cache::kBlocks;
  if (cache_->addresses[slot] != block) {
    const bool was_read =
        ReadSome(block, cache_->blocks[slot], Cache::kBlockBytes) == Cache::kBlockBytes;
    cache_->addresses[slot] = was_read ? block : 0;
    if (!was_read) return false;
  }
  memcpy(to, cache_->blocks[slot] + offset, size);
  return true;
}

bool ProcessMemory::ReadAll(std::span<const Piece> pieces) const {
  if (fd_ != kThisProcess || pieces.size() > kMostPieces) {
    return std::ranges::all_of(
        pieces, [this](const Piece& piece) { return Read(piece.address, piece.to, piece.size); });
  }
  iovec local[kMostPieces];
  iovec remote[kMostPieces];
  size_t bytes = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    local[i] = {pieces[i].to, pieces[i].size};
    remote[i] = {reinterpret_cast<void*>(pieces[i].address), pieces[i].size};
    bytes += pieces[i].size;
  }
  return pieces.empty() || ReadOwnMemory(local, remote, pieces.size()) == bytes;
}

}  // namespace planetrace::stacks
