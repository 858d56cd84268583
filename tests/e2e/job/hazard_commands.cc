// Commands that do what real jobs do to the libraries inside them.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "planetrace/scope.h"
#include "tests/e2e/job/commands.h"

namespace scripted_job {
namespace {

constexpr int kDescriptors = 1024;
std::atomic<int64_t> handled_signals;

struct TracesAtExit {
  ~TracesAtExit() {
    if (!is_armed) return;
    PLANETRACE_SCOPE("static destructor");
  }
  bool is_armed = false;
} traces_at_exit;

int64_t StatusOfChild(pid_t child) {
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

// MILLISECONDS. The child traces inside a scope of its parent's for that long.
int64_t Fork(const Words& words) {
  planetrace::Scope across("across the fork");
  const pid_t child = fork();
  if (child != 0) return StatusOfChild(child);
  for (int64_t i = 0; i <= words.Number(0); ++i, usleep(1000)) {
    PLANETRACE_SCOPE("in the child");
  }
  across.End();
  _exit(0);
}

// No fork handler runs.
int64_t RawFork(const Words& /*words*/) {
  planetrace::Scope across("across the fork");
  const auto child = static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
  if (child != 0) return StatusOfChild(child);
  { PLANETRACE_SCOPE("in the child"); }
  across.End();
  _exit(0);
}

// PROGRAM ARGUMENT...
int64_t Exec(const Words& words) {
  std::vector<char*> arguments;
  for (const std::string& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  return execvp(arguments[0], arguments.data());
}

// Every number becomes one end of a socket of the job's, and nothing must arrive at the other.
int reused_socket[2];
int64_t ReuseDescriptors(const Words& /*words*/) {
  for (int fd = 3; fd < kDescriptors; ++fd) close(fd);
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, reused_socket);
  for (int fd = 64; fd < kDescriptors - 64; ++fd) dup2(reused_socket[0], fd);
  return 0;
}

int64_t CountDisturbedDescriptors(const Words& /*words*/) {
  char byte = 0;
  int64_t disturbed = read(reused_socket[1], &byte, 1) > 0 ? 1 : 0;
  for (int fd = 64; fd < kDescriptors - 64; ++fd) disturbed += fcntl(fd, F_GETFD) < 0 ? 1 : 0;
  return disturbed;
}

// PATH
int64_t UseAndUnload(const Words& words) {
  void* library = dlopen(words.at(0).c_str(), RTLD_NOW);
  reinterpret_cast<void (*)()>(dlsym(library, "TraceFromLibrary"))();
  dlclose(library);
  return dlopen(words.at(0).c_str(), RTLD_NOW | RTLD_NOLOAD) == nullptr ? 0 : 1;
}

// COUNT. Returns how many scopes the thread and its handler wrote between them.
int64_t TraceUnderSignals(const Words& words) {
  signal(SIGALRM, [](int /*number*/) {
    PLANETRACE_SCOPE("in the handler");
    ++handled_signals;
  });
  itimerval timer{{0, 50}, {0, 50}};
  setitimer(ITIMER_REAL, &timer, nullptr);
  int64_t written = 0;
  for (; handled_signals < words.Number(0); ++written) {
    PLANETRACE_SCOPE("interrupted");
  }
  timer = {};
  setitimer(ITIMER_REAL, &timer, nullptr);
  signal(SIGALRM, SIG_IGN);
  return written + handled_signals;
}

// NAME. Makes that system call fail on every thread, and kills for some that no agent needs.
int64_t Forbid(const Words& words) {
  const std::map<std::string, uint32_t> calls = {
      {"socket", SYS_socket},          {"recvmsg", SYS_recvmsg},
      {"madvise", SYS_madvise},        {"prctl", SYS_prctl},
      {"clone3", SYS_clone3},          {"openat", SYS_openat},
      {"close_range", SYS_close_range}};
  std::vector<sock_filter> rules = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  const auto add = [&](uint32_t call, uint32_t action) {
    rules.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    rules.push_back(BPF_STMT(BPF_RET | BPF_K, action));
  };
  add(calls.at(words.at(0)), SECCOMP_RET_ERRNO | EPERM);
  for (const uint32_t call : {SYS_ptrace, SYS_perf_event_open, SYS_bpf, SYS_memfd_create}) {
    add(call, SECCOMP_RET_KILL_PROCESS);
  }
  rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<uint16_t>(rules.size()), rules.data()};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program);
}

// COUNT
int64_t LimitDescriptors(const Words& words) {
  const rlimit limit{static_cast<rlim_t>(words.Number(0)), static_cast<rlim_t>(words.Number(0))};
  return setrlimit(RLIMIT_NOFILE, &limit);
}

// SEED. Overwrites all of the shared memory, as a stray write would.
int64_t Scribble(const Words& words) {
  std::mt19937 random(words.Number(0));
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:planetrace") == std::string::npos) continue;
    auto* begin = reinterpret_cast<uint32_t*>(std::stoull(line, nullptr, 16));
    auto* end =
        reinterpret_cast<uint32_t*>(std::stoull(line.substr(line.find('-') + 1), nullptr, 16));
    std::generate(begin, end, std::ref(random));
    return end - begin;
  }
  return 0;
}

// ROUNDS. Closes all descriptors and writes to a new pipe, again and again. Returns how often the
// pipe had other numbers than the lowest, or lost its data.
int64_t ChurnDescriptors(const Words& words) {
  int64_t disturbed = 0;
  for (int64_t round = 0; round < words.Number(0); ++round) {
    closefrom(3);
    int ends[2] = {};
    char byte = 0;
    const bool is_lowest = pipe2(ends, O_NONBLOCK) == 0 && ends[0] == 3 && ends[1] == 4;
    usleep(20);
    disturbed += is_lowest && write(4, "x", 1) == 1 && read(3, &byte, 1) == 1 ? 0 : 1;
  }
  closefrom(3);
  return disturbed;
}

// Returns how many of a child's agent's doings show in its files: a pipe that stays open after the
// child has closed it, or a record lock that is gone.
int64_t StartAgentWithFilesOpen(const Words& /*words*/) {
  const pid_t child = fork();
  if (child != 0) return StatusOfChild(child);
  int ends[2] = {};
  const int locked = fileno(tmpfile());
  struct flock lock = {.l_type = F_WRLCK};
  if (pipe2(ends, O_NONBLOCK) != 0 || fcntl(locked, F_SETLK, &lock) != 0) _exit(100);
  const int high_end = fcntl(ends[1], F_DUPFD, 500);
  planetrace_start();
  close(ends[1]);
  close(high_end);
  char byte = 0;
  const bool is_held_open = read(ends[0], &byte, 1) != 0;
  const bool is_unlocked = fcntl(locked, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK;
  const bool is_started =
      std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}) > 1;
  _exit(is_held_open + is_unlocked + !is_started);
}

// Returns errno.
int64_t EnterUserNamespace(const Words& /*words*/) {
  return unshare(CLONE_NEWUSER) == 0 ? 0 : errno;
}

// The inner scope ends after the outer one.
int64_t OverlapScopes(const Words& /*words*/) {
  planetrace::Scope outer("outer");
  planetrace::Scope inner("inner");
  outer.End();
  inner.End();
  return 0;
}

int64_t EndMainThread(const Words& /*words*/) {
  std::thread([] {
    usleep(100'000);
    printf("left in the buffer");
  }).detach();
  pthread_exit(nullptr);
}

}  // namespace

Commands HazardCommands() {
  return {
      {"fork", Fork},
      {"raw-fork", RawFork},
      {"exec", Exec},
      {"reuse-descriptors", ReuseDescriptors},
      {"count-disturbed-descriptors", CountDisturbedDescriptors},
      {"use-and-unload", UseAndUnload},
      {"trace-under-signals", TraceUnderSignals},
      {"forbid", Forbid},
      {"limit-descriptors", LimitDescriptors},
      {"scribble", Scribble},
      {"churn-descriptors", ChurnDescriptors},
      {"start-agent-with-files-open", StartAgentWithFilesOpen},
      {"enter-user-namespace", EnterUserNamespace},
      {"overlap-scopes", OverlapScopes},
      {"end-main-thread", EndMainThread},
      {"trace-at-exit",
       [](const Words& /*words*/) -> int64_t { return traces_at_exit.is_armed = true; }},
      {"exit", [](const Words& words) -> int64_t { exit(static_cast<int>(words.Number(0))); }},
      {"_exit", [](const Words& words) -> int64_t { _exit(static_cast<int>(words.Number(0))); }},
  };
}

}  // namespace scripted_job
