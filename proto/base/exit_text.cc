#include "proto/base/exit_text.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/contract.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

// The numbers of signals are Linux's, whatever system the client runs on.
constexpr int kLinuxSigint = 2;
constexpr int kLinuxSigterm = 15;
constexpr size_t kMaxExceptionSummaryBytes = 300;

std::string LinuxSignalName(int number) {
  static constexpr const char* kNames[] = {
      "HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1", "SEGV",
      "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN", "TTOU",
      "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "IO",   "PWR",  "SYS"};
  if (number < 1 || number > std::ssize(kNames)) return absl::StrCat("signal ", number);
  return absl::StrCat("SIG", kNames[number - 1]);
}

}  // namespace

bool IsStatusKnown(const v1::Exit& exit) {
  return exit.has_code() || exit.signal() != 0 || exit.out_of_memory();
}

bool HasFailed(const v1::Process& process) {
  if (!process.has_exit()) return false;
  const v1::Exit& exit = process.exit();
  if (!exit.exception().empty()) return true;
  // Where the kernel does not tell, a process that was killed has left its recording partial.
  return IsStatusKnown(exit) ? !exit.has_code() || exit.code() != 0 : process.status() == kPartial;
}

bool IsDeath(const v1::Process& process, bool is_rank, bool job_has_ranks) {
  if (!HasFailed(process)) return false;
  if (is_rank) return true;
  const v1::Exit& exit = process.exit();
  const bool was_killed = exit.code() == 0 && exit.exception().empty();
  if (was_killed && exit.signal() == kLinuxSigterm) return false;
  if (job_has_ranks) return was_killed && process.role() == kWorkerRole;
  return was_killed || !exit.exception().empty();
}

bool WasInterrupted(const v1::Exit& exit) {
  if (!exit.exception().empty()) return absl::StartsWith(exit.exception(), "KeyboardInterrupt");
  return exit.signal() == kLinuxSigint || exit.code() == 128 + kLinuxSigint;
}

// Gloo, and NCCL under older releases of PyTorch, raise a plain RuntimeError. Its text is all that
// there is to go by.
bool RaisedOverPeer(const v1::Exit& exit) {
  static constexpr absl::string_view kMarks[] = {
      "gloo/transport", "connection closed by peer",     "connection reset by peer",
      "nccl error",     "nccl communicator was aborted", "monitoredbarrier"};
  const std::string text = absl::AsciiStrToLower(exit.exception());
  const auto has_mark = [&](absl::string_view mark) { return absl::StrContains(text, mark); };
  return absl::StartsWith(exit.exception(), "torch.distributed.Dist") ||
         (absl::StartsWith(exit.exception(), "RuntimeError") && absl::c_any_of(kMarks, has_mark));
}

std::string StatusText(const v1::Process& process) {
  const v1::Exit& exit = process.exit();
  if (exit.out_of_memory()) return "was killed for lack of memory";
  if (exit.signal() != 0) return "was killed by " + LinuxSignalName(exit.signal());
  if (exit.has_code()) return absl::StrCat("exited with ", exit.code());
  return HasFailed(process) && exit.exception().empty() ? "was killed or crashed; how is unknown"
                                                        : "ended; its status is unknown";
}

std::string ExitText(const v1::Process& process) {
  const absl::string_view exception = process.exit().exception();
  if (exception.empty()) return StatusText(process);
  const absl::string_view shown =
      exception.substr(0, std::min(exception.find('\n'), kMaxExceptionSummaryBytes));
  return absl::StrCat("raised ", ValidUtf8(shown), shown.size() < exception.size() ? "..." : "");
}

}  // namespace planetrace
