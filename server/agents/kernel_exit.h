#pragma once

#include <sys/types.h>

#include <optional>

#include "proto/base/file.h"
#include "proto/session.pb.h"

namespace planetrace {

inline constexpr uint32_t kExitingFlag = 0x4;  // PF_EXITING, among the flags of /proc/PID/stat.

// What the kernel tells of the end of a process that is not the daemon's child.
//
//   source            tells        when                      needs
//   /proc/PID/stat    the status   until it is reaped        the process's user, or CAP_SYS_PTRACE
//   PIDFD_GET_INFO    the status   once it is reaped         Linux 6.15
//   poll on a pidfd   the end      once all threads are gone Linux 5.3, or 6.5 across namespaces
//
// The first two work only for a process that has a pid in the daemon's namespace.
class KernelExit {
 public:
  enum class State { kRunning, kEnding, kUnseen };
  struct Reading {
    State state = State::kUnseen;
    std::optional<int> wait_status;  // As from wait(2).
    bool may_tell_more = false;      // A later reading may.
  };

  // Make it while the process lives. `pid` is 0 if it has none here. `socket` is one that the
  // process has connected, or -1. /proc shows a status of 0 to a reader that lacks the right to see
  // it, so a 0 counts only if the caller `may_inspect` the process.
  KernelExit(pid_t pid, int socket, bool may_inspect);

  Reading Read() const;

 private:
  pid_t pid_;
  bool may_inspect_;
  UniqueFd pidfd_;
};

// Sets the code or the signal.
void SetWaitStatus(int wait_status, v1::Exit& exit);

}  // namespace planetrace
