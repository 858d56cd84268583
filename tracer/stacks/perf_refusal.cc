#include "tracer/stacks/perf_refusal.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "tracer/stacks/seccomp_probe.h"

namespace planetrace::stacks {

const char* WhyPerfMustNotBeTried(ProcessMemory memory) {
  // The kernel would judge by the daemon's real user, and not by the caller that it reads for.
  if (!memory.is_this_process() && getuid() != geteuid()) {
    return "its running threads have no native frames, which a daemon cannot take for another "
           "user: start it with `planetrace run`, or use `planetrace stacks --no-daemon`";
  }
  if (SurvivesSystemCall(SYS_perf_event_open)) return nullptr;
  return "its running threads have no native frames, since a seccomp filter may kill for "
         "perf_event_open: allow that call, as in systemd's SystemCallFilter=, or before Linux "
         "5.16 use no filter";
}

bool IsPerfShortage(int open_error) {
  return open_error == 0 || open_error == EMFILE || open_error == ENFILE || open_error == ENOMEM;
}

const char* ExplainPerfFailure(int open_error) {
  if (open_error == 0) {
    return "its running threads have no native frames, since it may lock no more memory: raise the "
           "sysctl kernel.perf_event_mlock_kb, or its `ulimit -l`";
  }
  if (IsPerfShortage(open_error)) {
    return "its running threads have no native frames, since it has no descriptor or memory to "
           "spare: raise its `ulimit -n`";
  }
  if (open_error == EACCES || open_error == EPERM) {
    return "its running threads have no native frames, since perf_event_open is refused: set the "
           "sysctl kernel.perf_event_paranoid to 2 or less, and allow that call in any seccomp "
           "profile, as CAP_PERFMON does in a container";
  }
  return "its running threads have no native frames, since this kernel or sandbox has no "
         "perf_event_open: run it on Linux with CONFIG_PERF_EVENTS, and allow that call in any "
         "seccomp profile";
}

}  // namespace planetrace::stacks
