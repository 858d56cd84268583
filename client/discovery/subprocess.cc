#include "client/discovery/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/strings/str_split.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/clock/client_clock.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): only glibc declares it.

namespace planetrace {
namespace {

constexpr off_t kLastLinesBytes = 16 << 10;

std::string ShellCommand(const std::vector<std::string>& words) {
  std::string command;
  for (const std::string& word : words) absl::StrAppend(&command, " ", ShellWord(word));
  return command;
}

// The reading end of a pipe that nobody writes to, and that closes when this process ends.
int Lifeline() {
  static const int reading_end = [] {
    int ends[2] = {-1, -1};
    if (pipe(ends) != 0) return -1;
    for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
    return ends[0];
  }();
  return reading_end;
}

struct SpawnPlan {
  bool has_own_group = false;  // It then has no terminal, and ends when this process does.
  int output = -1;
  int errors = -1;  // -1: they go nowhere.
};

absl::StatusOr<pid_t> SpawnCommand(const std::vector<std::string>& words, const SpawnPlan& plan) {
  // A watcher stays in the command's process group, and kills that when the lifeline closes.
  std::string script = absl::StrCat(
      plan.has_own_group
          ? "exec 3<&0 </dev/null; (read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec 3<&-"
          : "exec",
      ShellCommand(words), plan.errors < 0 ? " 2>/dev/null" : "");
  std::string shell = "/bin/sh";
  std::string flag = "-c";
  const std::array<char*, 4> arguments = {shell.data(), flag.data(), script.data(), nullptr};

  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (plan.has_own_group) {
    posix_spawn_file_actions_adddup2(&streams, Lifeline(), STDIN_FILENO);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  }
  posix_spawn_file_actions_adddup2(&streams, plan.output, STDOUT_FILENO);
  if (plan.errors >= 0) posix_spawn_file_actions_adddup2(&streams, plan.errors, STDERR_FILENO);
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, shell.c_str(), &streams, &attributes, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&streams);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) return ErrnoError("cannot run " + words[0], error);
  return pid;
}

// `target` is a pid, or a group's id negated. As pid 1 of a container, this process inherits a
// group's watcher, so it waits for them all.
void KillAndReap(pid_t target) {
  kill(target, SIGKILL);
  while (waitpid(target, nullptr, 0) > 0 || errno == EINTR) {
  }
}

bool HasTerminal() {
  const UniqueFd terminal(open("/dev/tty", O_RDONLY | O_CLOEXEC));
  return terminal.valid() && tcgetpgrp(terminal.get()) == getpgrp();
}

// Reads until the command exits, and not until the pipe closes, which a child of it may keep open.
absl::StatusOr<CommandResult> AwaitCommand(const std::string& name, pid_t pid, int output,
                                           size_t max_bytes, absl::Duration patience) {
  constexpr int kExitPollMs = 2;
  const int64_t give_up_ns = ClientNowNs() + absl::ToInt64Nanoseconds(patience);
  CommandResult result;
  pollfd wait{.fd = output, .events = POLLIN};
  for (bool has_exited = false; ClientNowNs() < give_up_ns;) {
    if (poll(&wait, 1, has_exited ? 0 : kExitPollMs) > 0) {
      char block[1 << 16];
      const ssize_t count = read(output, block, sizeof block);
      if (count > 0) result.output.append(block, count);
      if (count == 0) wait.fd = -1;
      if (result.output.size() <= max_bytes) continue;
      return absl::ResourceExhaustedError(
          absl::StrCat(name, " printed more than ", FormatBytes(max_bytes)));
    }
    if (has_exited) return result;
    int outcome = 0;
    has_exited = waitpid(pid, &outcome, WNOHANG) != 0;
    result.exit_code = WIFEXITED(outcome) ? WEXITSTATUS(outcome) : 128 + WTERMSIG(outcome);
  }
  return absl::DeadlineExceededError(absl::StrCat(
      name, " did not finish within ", FormatNanoseconds(absl::ToDoubleNanoseconds(patience)),
      ": its cluster does not answer, or it waits for you to log in; try it by hand, or raise "
      "--timeout"));
}

}  // namespace

absl::StatusOr<CommandResult> RunCommand(const std::vector<std::string>& words, size_t max_bytes,
                                         absl::Duration timeout, Complaints complaints) {
  int ends[2];
  if (pipe(ends) != 0) return ErrnoError("cannot run " + words[0]);
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  const UniqueFd reader(ends[0]);
  UniqueFd writer(ends[1]);
  // Where nobody could be asked to log in, a group lets the command's children be ended with it.
  const SpawnPlan plan{.has_own_group = !HasTerminal(),
                       .output = writer.get(),
                       .errors = complaints == Complaints::kShown ? STDERR_FILENO : -1};
  ASSIGN_OR_RETURN(const pid_t pid, SpawnCommand(words, plan));
  writer = UniqueFd();
  absl::StatusOr<CommandResult> result =
      AwaitCommand(words[0], pid, reader.get(), max_bytes, 2 * timeout);
  if (plan.has_own_group) {
    KillAndReap(-pid);
  } else if (!result.ok() && waitpid(pid, nullptr, WNOHANG) == 0) {
    KillAndReap(pid);
  }
  return result;
}

absl::StatusOr<std::unique_ptr<BackgroundCommand>> BackgroundCommand::Start(
    const std::vector<std::string>& words) {
  // A file, unlike a pipe, needs no thread to keep it from filling.
  ASSIGN_OR_RETURN(File output, File::Scratch("/tmp"));
  const SpawnPlan plan{.has_own_group = true, .output = output.fd(), .errors = output.fd()};
  ASSIGN_OR_RETURN(const pid_t pid, SpawnCommand(words, plan));
  return std::unique_ptr<BackgroundCommand>(new BackgroundCommand(pid, std::move(output)));
}

BackgroundCommand::~BackgroundCommand() { End(); }

void BackgroundCommand::End() {
  if (pid_ != 0) KillAndReap(-std::exchange(pid_, 0));
}

bool BackgroundCommand::IsRunning() {
  if (pid_ != 0 && waitpid(pid_, nullptr, WNOHANG) != 0) End();
  return pid_ != 0;
}

std::vector<std::string> BackgroundCommand::LastLines() const {
  struct stat info {};
  fstat(output_.fd(), &info);
  const off_t size = std::min(info.st_size, kLastLinesBytes);
  std::vector<std::string> lines =
      absl::StrSplit(output_.ReadAt(info.st_size - size, size).value_or(""), '\n');
  lines.pop_back();
  return lines;
}

}  // namespace planetrace
