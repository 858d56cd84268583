#include "server/agents/kernel_exit.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "re2/re2.h"
#include "server/counters/kernel_files.h"
#include "tracer/abi/process_stat.h"

namespace planetrace {
namespace {

// From the kernel's asm-generic/socket.h and linux/pidfd.h, which Debian 12 has too old.
constexpr int kPeerPidfdOption = 77;  // SO_PEERPIDFD
struct PidfdInfo {
  uint64_t mask;
  uint64_t cgroup_id;
  uint32_t ids[11];
  int32_t exit_code;
};
constexpr uint64_t kPidfdInfoExit = 1 << 3;
constexpr unsigned long kPidfdGetInfo = _IOWR(0xff, 11, PidfdInfo);

constexpr uint32_t kEndingFlags = kExitingFlag | 0x200 | 0x400;  // PF_DUMPCORE, PF_SIGNALED

UniqueFd OpenPidfd(pid_t pid, int socket) {
  int fd = -1;
  socklen_t size = sizeof fd;
  if (getsockopt(socket, SOL_SOCKET, kPeerPidfdOption, &fd, &size) == 0) return UniqueFd(fd);
  return UniqueFd(pid == 0 ? -1 : static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
}

std::string ProcText(pid_t pid, const char* name) {
  return pid == 0 ? "" : KernelText(absl::StrCat("/proc/", pid, "/", name));
}

// Whether SIGKILL is queued for the process's main thread.
bool HasPendingKill(pid_t pid) {
  static const LazyRE2 kPendingSignals = {R"(\nSigPnd:\s*([0-9a-f]+))"};
  uint64_t pending = 0;
  return RE2::PartialMatch(ProcText(pid, "status"), *kPendingSignals, RE2::Hex(&pending)) &&
         (pending & 1U << (SIGKILL - 1)) != 0;
}

// Field 52 of proc(5). The fields after the name, which may hold spaces, count from 3.
std::optional<int> WaitStatusInStat(absl::string_view text) {
  constexpr size_t kIndex = 52 - 3;
  const std::vector<absl::string_view> fields =
      absl::StrSplit(text.substr(text.rfind(") ") + 2), ' ');
  int status = 0;
  if (fields.size() <= kIndex || !absl::SimpleAtoi(fields[kIndex], &status)) return std::nullopt;
  return WIFEXITED(status) || WIFSIGNALED(status) ? std::optional(status) : std::nullopt;
}

}  // namespace

KernelExit::KernelExit(pid_t pid, int socket, bool may_inspect)
    : pid_(pid), may_inspect_(may_inspect), pidfd_(OpenPidfd(pid, socket)) {}

// The sources are read in the order in which an ending process passes through them.
KernelExit::Reading KernelExit::Read() const {
  // An agent's thread, and with it the socket, may go before the main thread has begun to exit. The
  // kernel has then queued SIGKILL for that thread, whatever ends the process.
  const bool has_pending_kill = HasPendingKill(pid_);
  const std::string text = ProcText(pid_, "stat");
  const std::optional<abi::ProcessStat> stat = abi::ParseProcessStat(text);
  pollfd ended{pidfd_.get(), POLLIN, 0};
  const bool is_gone = poll(&ended, 1, 0) > 0;
  PidfdInfo info{.mask = kPidfdInfoExit};
  const bool has_info = pid_ != 0 && ioctl(pidfd_.get(), kPidfdGetInfo, &info) == 0;

  if (has_info && (info.mask & kPidfdInfoExit) != 0) return {State::kEnding, info.exit_code};
  if (!stat) {
    if (is_gone || (pid_ != 0 && !pidfd_.valid())) return {State::kEnding, std::nullopt, has_info};
    return {State::kUnseen, std::nullopt, pidfd_.valid()};
  }
  if (!is_gone && !has_pending_kill && (stat->flags & kEndingFlags) == 0) return {State::kRunning};
  const bool is_zombie = stat->state == 'Z' && stat->threads <= 1;
  const std::optional<int> status =
      (stat->flags & kExitingFlag) != 0 ? WaitStatusInStat(text) : std::nullopt;
  if (status && (*status != 0 || (may_inspect_ && is_zombie))) return {State::kEnding, status};
  return {State::kEnding, std::nullopt, !is_zombie || has_info};
}

void SetWaitStatus(int wait_status, v1::Exit& exit) {
  if (WIFSIGNALED(wait_status)) {
    exit.set_signal(WTERMSIG(wait_status));
  } else {
    exit.set_code(WEXITSTATUS(wait_status));
  }
}

}  // namespace planetrace
