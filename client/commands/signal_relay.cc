#include "client/commands/signal_relay.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <atomic>
#include <csignal>
#include <cstring>

#include "absl/strings/str_join.h"
#include "proto/base/child_process.h"
#include "proto/base/file.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr int kRelayedSignals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
// A scheduler signals a job's processes one by one, so the witness may get its signal a little
// later.
constexpr int kWitnessWaitMs = 50;
// A signal that reached the witness longer ago than this was sent to it alone, and is ignored.
constexpr int64_t kRecentSignalMs = 1000;
// Signals that follow each other this closely reach the witness as one.
constexpr int64_t kSameSignalMs = 200;

std::atomic<pid_t> relay_target = 0;
std::atomic<int> unrelayed_signal = 0;
int witness_socket = -1;
std::atomic_flag witness_is_busy;
int64_t last_witnessed_ms[NSIG];

// In the witness: when each signal last came.
std::atomic<int64_t> received_ms[NSIG];

int64_t MonotonicMs() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

bool TakeRecentSignal(int number) {
  for (int waited_ms = 0; waited_ms < kWitnessWaitMs; ++waited_ms, usleep(1000)) {
    if (MonotonicMs() - received_ms[number].exchange(0) < kRecentSignalMs) return true;
  }
  return false;
}

void HandleSignals(void (*handler)(int)) {
  for (const int number : kRelayedSignals) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // The command inherits that.
    action.sa_handler = handler;
    action.sa_flags = SA_RESTART;
    sigfillset(&action.sa_mask);  // A second handler on this thread would wait for the first.
    sigaction(number, &action, nullptr);
  }
}

// `pkill` should choose the witness only where it chooses the command. So of this program's name
// and command line, the witness keeps just the command's words.
void DisguiseWitness([[maybe_unused]] const std::vector<std::string>& command) {
#ifdef __linux__
  prctl(PR_SET_NAME, "signal-witness");
  const size_t size = ReadFile("/proc/self/cmdline", 8 << 20).value_or("").size();
  const size_t kept = absl::StrJoin(command, " ").size() + 1;
  if (size > kept) memset(program_invocation_name, ' ', size - kept);
#endif
}

// The witness reads signal numbers from the socket, and answers whether it has just had each one.
[[noreturn]] void RunWitness(int socket, const std::vector<std::string>& command) {
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(standard);
  DisguiseWitness(command);
  HandleSignals([](int number) { received_ms[number] = MonotonicMs(); });
  sigset_t relayed;
  sigemptyset(&relayed);
  for (const int number : kRelayedSignals) sigaddset(&relayed, number);
  pthread_sigmask(SIG_UNBLOCK, &relayed, nullptr);
  for (char number = 0; read(socket, &number, 1) == 1;) {
    const char answer = TakeRecentSignal(number) ? 1 : 0;
    if (write(socket, &answer, 1) != 1) break;
  }
  _exit(0);
}

// Safe in a signal handler.
bool WentToWholeGroup(int number) {
  while (witness_is_busy.test_and_set()) usleep(1000);
  const char question = static_cast<char>(number);
  char answer = 0;
  const bool is_witnessed = send(witness_socket, &question, 1, MSG_NOSIGNAL) == 1 &&
                            read(witness_socket, &answer, 1) == 1 && answer != 0;
  const int64_t now_ms = MonotonicMs();
  if (is_witnessed) last_witnessed_ms[number] = now_ms;
  const bool went_to_group = now_ms - last_witnessed_ms[number] < kSameSignalMs;
  witness_is_busy.clear();
  return went_to_group;
}

void RelaySignal(int number) {
  const int saved_errno = errno;
  const pid_t pid = relay_target;
  if (pid == 0) unrelayed_signal = number;
  const bool went_to_group = WentToWholeGroup(number);
  // The command may have ended meanwhile, or have left the group.
  if (pid != 0 && pid == relay_target && !(went_to_group && getpgid(pid) == getpgrp())) {
    kill(pid, number);
  }
  errno = saved_errno;
}

absl::Status StartWitness(const std::vector<std::string>& command) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) return ErrnoError("cannot make a socket");
  UniqueFd ours(ends[0]);
  const UniqueFd theirs(ends[1]);
  fcntl(ours.get(), F_SETFD, FD_CLOEXEC);
  const auto run = [&] {
    close(ours.Release());
    RunWitness(theirs.get(), command);
  };
  RETURN_IF_ERROR(ChildProcess::Fork(run).status());
  witness_socket = ours.Release();
  return absl::OkStatus();
}

}  // namespace

absl::Status StartSignalRelay(const std::vector<std::string>& command) {
  RETURN_IF_ERROR(StartWitness(command));
  HandleSignals(RelaySignal);
  return absl::OkStatus();
}

void RelaySignalsTo(pid_t pid) { relay_target = pid; }

int TakeUnrelayedSignal() { return unrelayed_signal.exchange(0); }

}  // namespace planetrace
