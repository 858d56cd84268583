#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>

#include "proto/base/file.h"
#include "tracer/abi/process_stat.h"

namespace planetrace {

// Reads the `stat` file of a folder such as /proc/41. There is no result if the process has gone.
// The name is left empty, since it would point into text that is freed here.
inline std::optional<abi::ProcessStat> ReadProcessStat(const std::filesystem::path& folder) {
  const std::string text = ReadFile(folder / "stat", abi::kMaxProcessStatBytes).value_or("");
  std::optional<abi::ProcessStat> stat = abi::ParseProcessStat(text);
  if (stat) stat->name = {};
  return stat;
}

inline std::optional<abi::ProcessStat> ReadProcessStat(pid_t pid) {
  return ReadProcessStat("/proc/" + std::to_string(pid));
}

}  // namespace planetrace
