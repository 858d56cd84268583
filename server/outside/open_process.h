#pragma once

#include <sys/types.h>

#include <filesystem>

#include "absl/status/statusor.h"
#include "proto/base/file.h"
#include "tracer/stacks/process_memory.h"

namespace planetrace {

// Pids are used again, but not within one tick of the kernel's clock.
struct ProcessKey {
  pid_t pid = 0;  // In the daemon's pid namespace.
  uint64_t start_ticks = 0;
};

// A process whose memory is open for reading, with the rights of the thread that opened it. It
// never reaches another process, and after an exec its memory reads as empty.
class OpenProcess {
 public:
  // NOT_FOUND if it has ended, or is hidden from this thread. Any other error is worded for the
  // user.
  static absl::StatusOr<OpenProcess> Open(ProcessKey key);

  int folder_fd() const { return folder_.get(); }
  // A path to its folder in /proc that does not go by its pid.
  std::filesystem::path folder() const;
  stacks::ProcessMemory memory() const { return stacks::ProcessMemory::Through(memory_.get()); }

  // Whether the program that was opened is gone, by an exit or an exec.
  bool HasLeft() const;

 private:
  UniqueFd folder_;
  UniqueFd memory_;
};

}  // namespace planetrace
