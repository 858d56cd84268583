// The seam between the readers of stacks and the process that they read. The agent reads its own
// process through it, and the daemon one that has no agent. The kernel does the reading either way,
// so what comes back may be stale, but a bad address is only an error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace planetrace::stacks {

class ProcessMemory {
 public:
  static ProcessMemory OfThisProcess() { return ProcessMemory(kThisProcess); }
  // `mem_fd` is an open /proc/PID/mem, which stays the caller's. It never reaches another program,
  // even after an exec or once the pid is used again.
  static ProcessMemory Through(int mem_fd) { return ProcessMemory(mem_fd); }
  // The exception: plain loads from this process, for a caller that knows each address to be good,
  // as one does that holds the GIL.
  static ProcessMemory Unchecked() { return ProcessMemory(kUnchecked); }

  // Blocks that have been read, so that neighbouring fields cost one system call between them. It
  // is never refreshed.
  struct Cache {
    static constexpr size_t kBlockBytes = 512;  // No block spans two pages.
    static constexpr size_t kBlocks = 64;
    uintptr_t addresses[kBlocks] = {};
    char blocks[kBlocks][kBlockBytes];
  };
  // The same memory, with Read and Get going through `cache`.
  ProcessMemory With(Cache& cache) const { return ProcessMemory(fd_, &cache); }

  bool is_this_process() const { return fd_ < 0; }

  // Returns how many bytes could be read before the first that is not mapped.
  size_t ReadSome(uintptr_t address, void* to, size_t size) const;
  bool Read(uintptr_t address, void* to, size_t size) const {
    return cache_ != nullptr ? ReadCached(address, to, size) : ReadSome(address, to, size) == size;
  }
  // Zero where it cannot be read.
  template <typename Value = uintptr_t>
  Value Get(uintptr_t address) const {
    Value value{};
    // NOLINTNEXTLINE(bugprone-sizeof-expression): many fields are pointers.
    return Read(address, &value, sizeof value) ? value : Value{};
  }

  struct Piece {
    uintptr_t address;
    void* to;
    size_t size;
  };
  static constexpr size_t kMostPieces = 64;
  // Reads them in order, and in this process with one system call. False unless all were read.
  bool ReadAll(std::span<const Piece> pieces) const;

 private:
  static constexpr int kThisProcess = -1;
  static constexpr int kUnchecked = -2;
  explicit ProcessMemory(int fd, Cache* cache = nullptr) : fd_(fd), cache_(cache) {}

  bool ReadCached(uintptr_t address, void* to, size_t size) const;

  int fd_;
  Cache* cache_;
};

}  // namespace planetrace::stacks
