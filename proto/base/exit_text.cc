#include "proto/base/exit_text.h"

#include "absl/strings/str_cat.h"
#include "proto/base/contract.h"

namespace planetrace {
namespace {

// The numbers are Linux's, whatever system the client runs on.
std::string LinuxSignalName(int number) {
  static constexpr const char* kNames[] = {
      "HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1", "SEGV",
      "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN", "TTOU",
      "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "IO",   "PWR",  "SYS"};
  if (number < 1 || number > std::ssize(kNames)) return absl::StrCat("signal ", number);
  return absl::StrCat("SIG", kNames[number - 1]);
}

}  // namespace

bool HasFailed(const v1::Process& process) {
  const v1::Exit& exit = process.exit();
  // Where the kernel does not tell, a process that was killed has left its recording partial.
  return exit.code() != 0 || exit.signal() != 0 || !exit.exception().empty() ||
         (!exit.has_code() && process.status() == kPartial);
}

std::string ExitText(const v1::Process& process) {
  const v1::Exit& exit = process.exit();
  if (!exit.exception().empty()) return "raised " + exit.exception();
  if (exit.out_of_memory()) return "was killed for lack of memory";
  if (exit.signal() != 0) return "was killed by " + LinuxSignalName(exit.signal());
  if (exit.has_code()) return absl::StrCat("exited with ", exit.code());
  return HasFailed(process) ? "was killed or crashed; how is unknown"
                            : "ended; its status is unknown";
}

}  // namespace planetrace
