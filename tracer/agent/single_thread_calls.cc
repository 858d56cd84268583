#include "tracer/agent/single_thread_calls.h"

#include <dlfcn.h>
#include <sched.h>

#include <string_view>
#include <utility>

#include "tracer/agent/descriptor_table.h"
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

// A job that has threads of its own is no better off without ours.
template <typename Call>
int CallWithoutAgentThreads(Call call) {
  const int errno_before = errno;
  const bool has_paused = CountJobThreads().value_or(1) == 1 && PauseAgent();
  if (has_paused) AwaitSingleThread();
  errno = errno_before;
  const long result = call();
  if (has_paused) ResumeAgent();
  return static_cast<int>(result);
}

// Most namespaces do not mind our threads, so the call is tried first.
template <typename Call>
int EnterNamespace(Call call) {
  const int errno_before = errno;
  const long result = call();
  if (result == 0 || (errno != EINVAL && errno != EUSERS)) return static_cast<int>(result);
  errno = errno_before;
  return CallWithoutAgentThreads(call);
}

int Unshare(int flags) {
  const auto call = [flags] { return syscall(SYS_unshare, flags); };
  return (flags & CLONE_FILES) != 0 ? CallWithoutAgentThreads(call) : EnterNamespace(call);
}

int SetNamespace(int fd, int type) {
  return EnterNamespace([fd, type] { return syscall(SYS_setns, fd, type); });
}

int CloseRange(unsigned first, unsigned last, int flags) {
  const auto call = [=] { return syscall(kCloseRangeCall, first, last, flags); };
  return (flags & kCloseRangeUnshare) != 0 ? CallWithoutAgentThreads(call)
                                           : static_cast<int>(call());
}

int SetCapabilities(void* header, const void* data) {
  return CallWithoutAgentThreads([header, data] { return syscall(SYS_capset, header, data); });
}

}  // namespace

void* SingleThreadWrapperOf(const char* name, void* function) {
  const std::pair<std::string_view, void*> wrappers[] = {
      {"unshare", reinterpret_cast<void*>(Unshare)},
      {"setns", reinterpret_cast<void*>(SetNamespace)},
      {"close_range", reinterpret_cast<void*>(CloseRange)},
      {"capset", reinterpret_cast<void*>(SetCapabilities)}};
  for (const auto& [wrapped, wrapper] : wrappers) {
    if (wrapped == name && function == dlsym(RTLD_NEXT, name)) return wrapper;
  }
  return function;
}

}  // namespace planetrace::agent

extern "C" {
#pragma GCC visibility push(default)
int unshare(int flags) noexcept { return planetrace::agent::Unshare(flags); }
int setns(int fd, int type) noexcept { return planetrace::agent::SetNamespace(fd, type); }
int close_range(unsigned first, unsigned last, int flags) noexcept {
  return planetrace::agent::CloseRange(first, last, flags);
}
int capset(void* header, const void* data) noexcept {
  return planetrace::agent::SetCapabilities(header, data);
}
#pragma GCC visibility pop
}
