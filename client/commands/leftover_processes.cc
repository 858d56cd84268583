#include "client/commands/leftover_processes.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "proto/base/file.h"
#include "proto/base/outcome.h"
#include "proto/base/process_stat.h"

namespace planetrace {
namespace {

constexpr char kLeftoverCure[] = "make the command wait for it, as a shell does with `wait`";

// False also for a process that has ended, or is another user's.
bool ProcFileHolds(pid_t pid, const char* name, absl::string_view text) {
  const auto content = ReadFile(absl::StrCat("/proc/", pid, "/", name), 64 << 20);
  return content.ok() && absl::StrContains(*content, text);
}

// In clock ticks since the machine started, or 0.
uint64_t StartTimeOf(pid_t pid) {
  const std::optional<abi::ProcessStat> stat = ReadProcessStat(pid);
  return stat ? stat->start_ticks : 0;
}

}  // namespace

std::set<pid_t> FindLeftoverProcesses(const PrivateDaemon& daemon) {
  const std::string variable =
      absl::StrCat(kRuntimeDirVariable, "=", daemon.runtime_dir().string()) + '\0';
  const std::string buffer = absl::StrCat("memfd:", SharedMemoryName(daemon.pid()), " ");
  // Reading a process's memory waits for its lock, so older ones, which may hang, are left alone.
  const uint64_t daemon_start = StartTimeOf(daemon.pid());
  std::set<pid_t> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end;
       entry.increment(error)) {
    pid_t pid = 0;
    if (absl::SimpleAtoi(entry->path().filename().string(), &pid) && pid != daemon.pid() &&
        StartTimeOf(pid) >= daemon_start &&
        (ProcFileHolds(pid, "environ", variable) || ProcFileHolds(pid, "maps", buffer))) {
      found.insert(pid);
    }
  }
  return found;
}

void NoteLeftoverProcesses(std::set<pid_t> leftovers, v1::Manifest& manifest) {
  v1::Host& host = *manifest.mutable_hosts(0);
  // After an exec, a pid is in the list again, and only its last entry still runs.
  for (int i = host.processes_size(); i-- > 0;) {
    v1::Process& process = *host.mutable_processes(i);
    if (leftovers.erase(process.pid()) == 0) continue;
    Degrade(
        process, kPartial,
        absl::StrCat("it outlived the command, so its later events are missing: ", kLeftoverCure));
    Degrade(host, kPartial, "the command left processes running");
  }
  if (leftovers.empty()) return;
  manifest.add_warnings(
      absl::StrCat("the command left pid ", absl::StrJoin(leftovers, ", "),
                   " running, and what that starts from now on is not recorded: ", kLeftoverCure));
}

}  // namespace planetrace
