// Parses /proc/PID/stat, as proc(5) describes it. It needs neither the heap nor a C++ runtime, so
// the agent, the daemon and the client all use it.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace planetrace::abi {

// Enough for the whole of any such file.
inline constexpr size_t kMaxProcessStatBytes = 2048;

// Times are in the kernel's clock ticks, of which a second has sysconf(_SC_CLK_TCK).
struct ProcessStat {
  int32_t pid = 0;
  std::string_view name;  // Points into the text that was parsed.
  char state = 0;         // R running, S sleeping, T or t stopped, Z zombie, and so on.
  int32_t parent_pid = 0;
  int32_t process_group = 0;
  int32_t session = 0;
  uint32_t flags = 0;  // The PF_* bits of the kernel's linux/sched.h.
  uint64_t minor_faults = 0;
  uint64_t major_faults = 0;
  uint64_t user_ticks = 0;
  uint64_t system_ticks = 0;
  int64_t threads = 0;
  uint64_t start_ticks = 0;  // Since the machine booted.
  uint64_t virtual_bytes = 0;
  int64_t resident_pages = 0;
};

// Empty if the text is cut short or is no such file, as when the process has gone.
inline std::optional<ProcessStat> ParseProcessStat(std::string_view text) {
  constexpr size_t kFieldAfterName = 3;
  constexpr size_t kLastField = 24;
  // The second field is the name in parentheses, which may itself hold spaces and parentheses.
  const size_t open = text.find(" (");
  const size_t close = text.rfind(") ");
  if (open == text.npos || close == text.npos || close < open + 2) return std::nullopt;

  std::string_view fields[kLastField + 1];  // Numbered from 1, as in proc(5).
  fields[1] = {text.data(), open};
  const char* at = text.data() + close + 2;
  const char* const end = text.data() + text.size();
  for (size_t number = kFieldAfterName; number <= kLastField; ++number) {
    const char* const space = std::find(at, end, ' ');
    if (space == end || space == at) return std::nullopt;
    fields[number] = {at, space};
    at = space + 1;
  }

  const auto read = [&fields](size_t number, auto& value) {
    const char* const last = fields[number].data() + fields[number].size();
    const auto [stop, error] = std::from_chars(fields[number].data(), last, value);
    return error == std::errc() && stop == last;
  };
  ProcessStat stat;
  stat.name = {text.data() + open + 2, close - open - 2};
  stat.state = fields[kFieldAfterName].front();
  const bool is_whole =
      read(1, stat.pid) && read(4, stat.parent_pid) && read(5, stat.process_group) &&
      read(6, stat.session) && read(9, stat.flags) && read(10, stat.minor_faults) &&
      read(12, stat.major_faults) && read(14, stat.user_ticks) && read(15, stat.system_ticks) &&
      read(20, stat.threads) && read(22, stat.start_ticks) && read(23, stat.virtual_bytes) &&
      read(24, stat.resident_pages);
  return is_whole ? std::optional(stat) : std::nullopt;
}

}  // namespace planetrace::abi
