#include "proto/base/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "proto/base/status.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): only glibc declares it.

namespace planetrace {
namespace {

// Leaves a watcher in the process group and then becomes the program. The watcher waits for the end
// of the shell's standard input, and kills the group. PR_SET_PDEATHSIG would reach only the child
// itself, fires when the spawning thread ends, and is Linux's alone.
constexpr char kWatcherScript[] =
    R"(exec 3<&0 </dev/null; (read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec 3<&- "$@")";

// The reading end of a pipe that nobody writes to, and that the kernel closes with this process.
absl::StatusOr<int> ParentPipe() {
  static const auto* const kPipe = new absl::StatusOr<Pipe>(Pipe::Open());
  if (!kPipe->ok()) return kPipe->status();
  return (*kPipe)->reader.get();
}

std::vector<char*> ArgumentVector(const std::vector<std::string>& words) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (const std::string& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  return arguments;
}

std::vector<std::string> EnvironmentWith(const std::vector<std::string>& variables) {
  std::vector<std::string> all = variables;
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    const std::string_view variable = *inherited;
    const std::string_view name = variable.substr(0, variable.find('=') + 1);
    const auto sets_it = [name](const std::string& one) { return one.starts_with(name); };
    if (std::none_of(variables.begin(), variables.end(), sets_it)) all.emplace_back(variable);
  }
  return all;
}

}  // namespace

absl::StatusOr<Pipe> Pipe::Open() {
  // macOS has no call that does both at once.
  int ends[2];
  if (pipe(ends) != 0) return ErrnoError("cannot make a pipe");
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  return Pipe{UniqueFd(ends[0]), UniqueFd(ends[1])};
}

absl::StatusOr<ChildProcess> ChildProcess::Spawn(const std::vector<std::string>& words,
                                                 const SpawnOptions& options) {
  const bool dies_with_parent = options.group == ProcessGroup::kOwnAndDiesWithParent;
  std::vector<std::string> command = words;
  int input = options.input;
  if (dies_with_parent) {
    command.insert(command.begin(), {"/bin/sh", "-c", kWatcherScript, "/bin/sh"});
    ASSIGN_OR_RETURN(input, ParentPipe());
  }
  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  for (const auto& [from, to] :
       {std::pair(input, STDIN_FILENO), std::pair(options.output, STDOUT_FILENO),
        std::pair(options.errors, STDERR_FILENO)}) {
    if (from >= 0) posix_spawn_file_actions_adddup2(&streams, from, to);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (options.group != ProcessGroup::kInherited) {
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  }
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, command[0].c_str(), &streams, &attributes, ArgumentVector(command).data(),
                   ArgumentVector(EnvironmentWith(options.variables)).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&streams);
  if (error != 0) return ErrnoError("cannot run " + words[0], error);
  return ChildProcess(pid, dies_with_parent);
}

absl::StatusOr<ChildProcess> ChildProcess::Fork(absl::FunctionRef<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t pid = fork();
  if (pid == 0) {
    body();
    _exit(0);
  }
  const int error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (pid < 0) return ErrnoError("cannot fork", error);
  return ChildProcess(pid, /*kills_group=*/false);
}

std::optional<int> ChildProcess::Reap(int options) {
  while (!exit_code_) {
    int outcome = 0;
    const pid_t reaped = waitpid(pid_, &outcome, options);
    if (reaped == 0) break;
    if (reaped < 0 && errno == EINTR) continue;
    // While SIGCHLD is ignored the kernel keeps no exit code, and the child counts as a success.
    exit_code_ = WIFSIGNALED(outcome) ? 128 + WTERMSIG(outcome) : WEXITSTATUS(outcome);
  }
  return exit_code_;
}

std::optional<int> ChildProcess::Poll() { return Reap(WNOHANG); }

int ChildProcess::Wait() { return Reap(0).value_or(0); }

void ChildProcess::Kill() {
  if (std::exchange(kills_group_, false)) {
    kill(-pid_, SIGKILL);  // The watcher has kept the group's id from being reused.
    Wait();
    // As pid 1 of a container, this process inherits the rest of the group and must reap it too.
    while (waitpid(-pid_, nullptr, 0) > 0 || errno == EINTR) {
    }
  } else if (!Poll()) {
    kill(pid_, SIGKILL);
    Wait();
  }
}

absl::Status Exec(const std::vector<std::string>& words) {
  const std::vector<char*> arguments = ArgumentVector(words);
  execvp(arguments[0], arguments.data());
  const int error = errno;
  return ErrnoError("cannot run " + words[0], error);
}

}  // namespace planetrace
