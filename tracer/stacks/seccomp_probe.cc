#include "tracer/stacks/seccomp_probe.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <charconv>
#include <csignal>

#include "tracer/stacks/proc_file.h"

namespace planetrace::stacks {
namespace {

// The child shares the caller's memory, and reports through this how far it got.
struct SeccompTrial {
  long call;
  std::atomic<bool> survived_wait = false;
  std::atomic<bool> survived_call = false;
};

// A child that cannot be waited for stays as a zombie, and one of those is enough.
constinit std::atomic<bool> seccomp_kills_for_wait;

// Before Linux 5.16, a signal that dumps core killed every process that shared the victim's memory.
// A child with a copy instead would stall a large job, and can corrupt pages pinned for RDMA.
bool ChildDiesAlone() {
  char buffer[64];
  const std::string_view release = ReadProcFile(AT_FDCWD, "/proc/sys/kernel/osrelease", buffer);
  const char* const end = release.data() + release.size();
  int major = 0;
  int minor = 0;
  const char* const dot = std::from_chars(release.data(), end, major).ptr;
  if (dot != end) std::from_chars(dot + 1, end, minor);
  return major > 5 || (major == 5 && minor >= 16);
}

int RunSeccompTrial(void* pointer) {
  auto& trial = *static_cast<SeccompTrial*>(pointer);
  // A limit of one byte, unlike one of none, also keeps the kernel from piping a dump to a handler.
  // Setting it fails only where the hard limit is 0 already.
  const rlimit no_dump{1, 1};
  syscall(SYS_prlimit64, 0, RLIMIT_CORE, &no_dump, nullptr);
  syscall(SYS_wait4, -1, nullptr, __WALL, nullptr);  // It has no children, so this returns at once.
  trial.survived_wait = true;
  syscall(trial.call, -1L, -1L, -1L, -1L, -1L, -1L);
  trial.survived_call = true;
  return 0;
}

bool HasSeccompFilter() {
  const int mode = prctl(PR_GET_SECCOMP);
  return mode > 0 || (mode < 0 && errno != EINVAL);  // EINVAL is from a kernel without seccomp.
}

}  // namespace

bool SurvivesSystemCall(long number) {
  if (!HasSeccompFilter()) return true;
  if (seccomp_kills_for_wait || !ChildDiesAlone()) return false;

  // The child sends no signal when it ends, so the job gets no SIGCHLD and its own waits pass the
  // child over. CLONE_VFORK suspends only this thread, whose stack the child can therefore borrow.
  constexpr int kFlags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_VFORK;
  alignas(16) char stack[16 << 10];
  SeccompTrial trial{.call = number};
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int child = clone(RunSeccompTrial, stack + sizeof stack, kFlags, &trial);
  if (trial.survived_wait) {
    syscall(SYS_wait4, child, nullptr, __WALL, nullptr);
  } else if (child > 0) {
    seccomp_kills_for_wait = true;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return trial.survived_call;
}

SeccompWatch::~SeccompWatch() { CloseProcFile(status_fd_); }

int SeccompWatch::CountFilters() {
  if (!HasSeccompFilter()) return 0;
  constexpr std::string_view kKey = "\nSeccomp_filters:\t";  // From Linux 5.9.
  if (status_fd_ < 0) status_fd_ = OpenProcFile(AT_FDCWD, "/proc/thread-self/status");
  char buffer[16 << 10];
  const std::string_view text = ReadProcFile(status_fd_, buffer);
  int count = 1;
  if (const size_t at = text.find(kKey); at != text.npos) {
    std::from_chars(text.data() + at + kKey.size(), text.data() + text.size(), count);
  }
  return count;
}

}  // namespace planetrace::stacks
