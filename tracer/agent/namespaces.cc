#include "tracer/agent/namespaces.h"

#include <dlfcn.h>
#include <sched.h>

#include <cstring>

#include "tracer/agent/lifecycle.h"
#include "tracer/agent/system.h"
#include "tracer/agent/threads.h"

namespace planetrace::agent {
namespace {

// The kernel still counts a thread for a moment after it has ended.
void AwaitSingleThread() {
  constexpr int64_t kPatienceMs = 2000;
  constexpr int64_t kBlindWaitMs = 20;
  const int64_t deadline_ms = NowMs() + (CountAllThreads() ? kPatienceMs : kBlindWaitMs);
  while (CountAllThreads() != 1 && NowMs() < deadline_ms) usleep(200);
}

template <typename Call>
int CallWithoutAgentThreads(Call call) {
  const int errno_before = errno;
  const bool has_paused = PauseAgent();
  if (has_paused) AwaitSingleThread();
  errno = errno_before;
  const long result = call();
  if (has_paused) ResumeAgent();
  return static_cast<int>(result);
}

// Most calls do not mind our threads, and a job with threads of its own fails either way.
template <typename Call>
int CallAsIfAlone(Call call) {
  const int errno_before = errno;
  const long result = call();
  if (result == 0 || (errno != EINVAL && errno != EUSERS)) return static_cast<int>(result);
  if (const KeepErrno keep_errno; CountJobThreads().value_or(1) > 1) return -1;
  errno = errno_before;
  return CallWithoutAgentThreads(call);
}

int Unshare(int flags) {
  const auto call = [flags] { return syscall(SYS_unshare, flags); };
  // This one would succeed, but the keeper would hold the job's old descriptors open for good.
  return (flags & CLONE_FILES) != 0 ? CallWithoutAgentThreads(call) : CallAsIfAlone(call);
}

int SetNamespace(int fd, int type) {
  return CallAsIfAlone([fd, type] { return syscall(SYS_setns, fd, type); });
}

}  // namespace

void* NamespaceWrapperOf(const char* name, void* function) {
  if (function != dlsym(RTLD_NEXT, name)) return function;
  if (strcmp(name, "unshare") == 0) return reinterpret_cast<void*>(Unshare);
  return strcmp(name, "setns") == 0 ? reinterpret_cast<void*>(SetNamespace) : function;
}

}  // namespace planetrace::agent

extern "C" {
#pragma GCC visibility push(default)
int unshare(int flags) noexcept { return planetrace::agent::Unshare(flags); }
int setns(int fd, int type) noexcept { return planetrace::agent::SetNamespace(fd, type); }
#pragma GCC visibility pop
}
