#include "tracer/agent/lifecycle.h"

#include <algorithm>
#include <cstdlib>

#include "planetrace/planetrace.h"
#include "tracer/agent/connection.h"
#include "tracer/agent/control.h"
#include "tracer/agent/exit_page.h"
#include "tracer/agent/identity.h"
#include "tracer/agent/join_wait.h"
#include "tracer/agent/keeper.h"
#include "tracer/agent/system.h"
#include "tracer/agent/tracers.h"
#include "tracer/platform/platform_sinks.h"
#include "tracer/platform/sinks.h"

namespace planetrace::agent {

std::atomic<bool> restart_is_due;

namespace {

std::atomic<pid_t> started_in;
int64_t join_wait_ms;
pthread_once_t hooks_once = PTHREAD_ONCE_INIT;

int WantedLevel() {
  // Lets the next inline check through, to the call that starts the agent.
  return restart_is_due ? INT_MAX : std::max(active.level.load(), sink_level.load());
}

void AfterForkInChild() {
  const KeepErrno keep_errno;
  started_in = 0;
  ResetWritersAfterFork();
  ResetKeeperAfterFork();
  ResetControlAfterFork();
  ResetIdentityAfterFork();
  restart_is_due = true;
  PublishLevel();
  ResetTracersAfterFork();
}

void InstallHooks() {
  InitializeWriters();
  pthread_atfork(nullptr, nullptr, AfterForkInChild);
  SetSinkFromEnvironment();
}

__attribute__((constructor)) void OnLoad() {
#ifdef __GLIBC__
  // Handlers run in reverse order, so that of a preloaded agent runs after all that could crash.
  on_exit([](int status, void* /*unused*/) { AnnounceExitCode(status); }, nullptr);
#endif
  if (AnyTracerStartsTheAgent()) StartAgent();
}

__attribute__((destructor)) void OnUnload() { BeforeExit(); }

[[noreturn]] void ExitNow(int status) {
  BeforeExit();
  AnnounceExitCode(status);
  while (true) syscall(SYS_exit_group, status);
}

}  // namespace

void StartAgent() {
  const KeepErrno keep_errno;
  pid_t nobody = 0;
  if (started_in.compare_exchange_strong(nobody, getpid())) {
    if (restart_is_due.exchange(false)) PublishLevel();
    pthread_once(&hooks_once, InstallHooks);
    WatchMainThread();
    ReadIdentityFromEnvironment();
    ReadDaemonSettingsFromEnvironment();
    const char* wait_ms = secure_getenv("PLANETRACE_WAIT_MS");
    join_wait_ms = wait_ms == nullptr ? 0 : strtol(wait_ms, nullptr, 10);
    StartControlThread(join_wait_ms);
  }
  AwaitCaptures();
}

bool PauseAgent() {
  // A child of vfork or of a bare clone has none of the threads that this memory speaks of.
  return getpid() == started_in && EndAgentThreads();
}

void ResumeAgent() {
  const KeepErrno keep_errno;
  StartControlThread(join_wait_ms);
  AwaitCaptures();
}

void SetCaptureLevel(int level) {
  active.level = level;
  PublishLevel();
}

void PublishLevel() {
  for (int level = -1; level != WantedLevel();) {
    level = WantedLevel();
    __atomic_store_n(&planetrace_active_level, level, __ATOMIC_SEQ_CST);
  }
}

void BeforeExit() {
  // A child of vfork shares this memory.
  if (active.generation == 0 || getpid() != started_in) return;
  FlushTracersAtExit();
  AwaitIdentitySent();
  if (const Writer writer; writer) writer.accounts().MarkExited();
}

}  // namespace planetrace::agent

// Python's multiprocessing ends its workers this way. Unmarked, they would look killed.
extern "C" __attribute__((visibility("default"))) void _exit(int status) {
  planetrace::agent::ExitNow(status);
}

// AddressSanitizer refuses to start a program that has any library loaded ahead of it. This lifts
// that where ASAN_OPTIONS cannot be set, as by Kubernetes' admission policy. It runs before the
// sanitizer is ready, and a program's own function of this name comes first.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" __attribute__((visibility("default"), no_sanitize("address"))) const char*
__asan_default_options() {
  return "verify_asan_link_order=0";
}
