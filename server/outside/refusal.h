// The kernel refuses to open a process's memory with one error, whatever the cause. This goes
// through its checks in its order (see "Ptrace access mode checking" in ptrace(2)) to find which.
#pragma once

#include <string>

#include "server/outside/process_status.h"

namespace planetrace {

struct RefusalFacts {
  ProcessStatus reader;  // The thread that was refused.
  ProcessStatus target;
  uid_t owner_of_files =
      0;               // Of those in its folder in /proc, which is root if it is not dumpable.
  int yama_scope = 0;  // kernel.yama.ptrace_scope
  bool is_outside_user_namespace = false;  // The reader has one, and the target is the host's.
};

// The cause and the cure.
std::string ExplainRefusal(const RefusalFacts& facts);

}  // namespace planetrace
