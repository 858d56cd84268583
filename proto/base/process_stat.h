#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/base/file.h"

namespace planetrace {

// The fields of /proc/PID/stat that follow the process's name, so the state is the first. Empty if
// there is no such process.
inline std::vector<std::string> ReadProcessStat(pid_t pid) {
  const std::string line = ReadFile(absl::StrCat("/proc/", pid, "/stat"), 4096).value_or("");
  return absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
}

}  // namespace planetrace
