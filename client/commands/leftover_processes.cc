#include "client/commands/leftover_processes.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "proto/common/file.h"
#include "proto/common/outcome.h"

namespace planetrace {
namespace {

constexpr char kLeftoverCure[] = "make the command wait for it, as a shell does with `wait`";

// False also for a process that has ended, or is another user's.
bool ProcFileHolds(pid_t pid, const char* name, absl::string_view text) {
  const auto content = ReadFile(absl::StrCat("/proc/", pid, "/", name), 64 << 20);
  return content.ok() && absl::StrContains(*content, text);
}

}  // namespace

std::set<pid_t> FindLeftoverProcesses(const std::string& runtime_dir) {
  const std::string variable = absl::StrCat(kRuntimeDirVariable, "=", runtime_dir) + '\0';
  std::set<pid_t> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end;
       entry.increment(error)) {
    pid_t pid = 0;
    if (absl::SimpleAtoi(entry->path().filename().string(), &pid) &&
        ProcFileHolds(pid, "environ", variable)) {
      found.insert(pid);
    }
  }
  return found;
}

void NoteLeftoverProcesses(std::set<pid_t> leftovers, v1::Manifest& manifest) {
  v1::Host& host = *manifest.mutable_hosts(0);
  // After an exec, a pid is in the list again, and only its last entry still runs.
  std::set<pid_t> seen;
  for (int i = host.processes_size(); i-- > 0;) {
    v1::Process& process = *host.mutable_processes(i);
    if (!seen.insert(process.pid()).second) continue;
    if (leftovers.erase(process.pid()) == 0 &&
        !ProcFileHolds(process.pid(), "maps", "libplanetrace.so")) {
      continue;
    }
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
