#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/outside/open_process.h"

namespace planetrace {

// The processes in the daemon's pid namespace, without the kernel's threads.
class ProcessTable {
 public:
  struct Entry {
    absl::Duration Age() const;

    ProcessKey key;
    pid_t parent = 0;  // When it was first seen. It stays, although the parent may end.
  };

  // Reads only the processes that are new, so it is cheap to repeat.
  void Refresh();

  const std::map<pid_t, Entry>& entries() const { return entries_; }
  // Null if there is none.
  const Entry* Find(pid_t pid) const;
  const Entry* ParentOf(const Entry& child) const;

 private:
  std::map<pid_t, Entry> entries_;
  std::vector<pid_t> kernel_threads_;  // Sorted.
};

// Its command line, or the title that it has set. Empty if it has ended.
std::vector<std::string> ReadArguments(pid_t pid);

}  // namespace planetrace
