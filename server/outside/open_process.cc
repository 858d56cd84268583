#include "server/outside/open_process.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "absl/strings/match.h"
#include "proto/base/process_stat.h"
#include "proto/base/status.h"
#include "server/counters/kernel_files.h"
#include "server/outside/process_status.h"
#include "server/outside/refusal.h"

namespace planetrace {
namespace {

absl::Status ProcessHasEnded() { return absl::NotFoundError("it ended before it could be read"); }

absl::Status RefusalOf(const std::filesystem::path& folder) {
  const std::optional<ProcessStatus> reader = ReadProcessStatus("/proc/thread-self");
  const std::optional<ProcessStatus> target = ReadProcessStatus(folder);
  struct stat memory_file {};
  if (!reader || !target || stat((folder / "mem").c_str(), &memory_file) != 0) {
    return ProcessHasEnded();
  }
  RefusalFacts facts{.reader = *reader, .target = *target, .owner_of_files = memory_file.st_uid};
  const KernelFile scope(std::filesystem::path("/proc/sys/kernel/yama/ptrace_scope"));
  facts.yama_scope = static_cast<int>(scope.NumberAt(0).value_or(0));
  // Only the host's user namespace has all uids.
  const auto has_all_uids = [](const std::filesystem::path& process) {
    return absl::EndsWith(KernelText(process / "uid_map"), " 4294967295\n");
  };
  facts.is_outside_user_namespace = has_all_uids(folder) && !has_all_uids("/proc/self");
  return absl::PermissionDeniedError(ExplainRefusal(facts));
}

}  // namespace

absl::StatusOr<OpenProcess> OpenProcess::Open(ProcessKey key) {
  // The kernel lets any thread read its own process, whatever credentials it has taken on.
  if (key.pid == getpid()) return absl::PermissionDeniedError("it is the daemon itself");
  OpenProcess process;
  process.folder_ = UniqueFd(open(ProcFolderOf(key.pid).c_str(), O_DIRECTORY | O_CLOEXEC));
  if (!process.folder_.valid()) {
    const absl::Status error = ErrnoError("the daemon cannot open its folder in /proc");
    return absl::IsResourceExhausted(error) ? error : ProcessHasEnded();
  }
  const std::optional<abi::ProcessStat> stat = ReadProcessStat(process.folder());
  if (!stat || stat->start_ticks != key.start_ticks) return ProcessHasEnded();
  if (stat->state == 'Z') {
    if (stat->threads <= 1) return ProcessHasEnded();
    return absl::FailedPreconditionError(
        "its main thread has ended, and with it the way to its memory: start the job with "
        "`planetrace run`");
  }
  process.memory_ = UniqueFd(openat(process.folder_fd(), "mem", O_RDONLY | O_CLOEXEC));
  if (process.memory_.valid()) return process;
  if (errno == EACCES || errno == EPERM) return RefusalOf(process.folder());
  if (errno == ESRCH || errno == ENOENT) return ProcessHasEnded();
  return ErrnoError("the daemon cannot open its memory");
}

std::filesystem::path OpenProcess::folder() const {
  return absl::StrCat("/proc/self/fd/", folder_.get());
}

// Reading an address that is not mapped is an error, but only for as long as there is a memory.
bool OpenProcess::HasLeft() const {
  char byte = 0;
  return pread(memory_.get(), &byte, 1, 0) == 0;
}

}  // namespace planetrace
