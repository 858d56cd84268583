// The seam between the readers of stacks and the process that they read. The agent reads its own
// process through it, and the daemon one that has no agent. The kernel does the reading either way,
// so what comes back may be stale, but a bad address is only an error.
#pragma once

#include <cstddef>
#include <cstdint>

namespace planetrace::stacks {

class ProcessMemory {
 public:
  static ProcessMemory OfThisProcess() { return ProcessMemory(kThisProcess); }
  // `mem_fd` is an open /proc/PID/mem, which stays the caller's. It never reaches another program,
  // even after an exec or once the pid is used again.
  static ProcessMemory Through(int mem_fd) { return ProcessMemory(mem_fd); }

  bool is_this_process() const { return fd_ == kThisProcess; }

  // Returns how many bytes could be read before the first that is not mapped.
  size_t ReadSome(uintptr_t address, void* to, size_t size) const;
  bool Read(uintptr_t address, void* to, size_t size) const {
    return ReadSome(address, to, size) == size;
  }

 private:
  static constexpr int kThisProcess = -1;
  explicit ProcessMemory(int fd) : fd_(fd) {}

  int fd_;
};

}  // namespace planetrace::stacks
