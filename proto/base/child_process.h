// The one place where the client and the daemon start other processes.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/base/file.h"

namespace planetrace {

// Both ends are closed on exec, so a child gets one only through SpawnOptions.
struct Pipe {
  static absl::StatusOr<Pipe> Open();

  UniqueFd reader;
  UniqueFd writer;
};

enum class ProcessGroup {
  // The child shares the terminal with this process, and gets its Ctrl-C.
  kInherited,
  // The child leads a new group, which the terminal's signals do not reach.
  kOwn,
  // The same, and the whole group is killed when this process ends, even by SIGKILL. The child's
  // standard input is /dev/null. It is started by a shell, so a program that cannot be run shows
  // as the exit code 126 or 127.
  kOwnAndDiesWithParent,
};

struct SpawnOptions {
  // Descriptors for the child's standard streams. -1: it inherits that stream.
  int input = -1;
  int output = -1;
  int errors = -1;
  ProcessGroup group = ProcessGroup::kInherited;
  std::vector<std::string> variables;  // Each "NAME=value" is set in the child's environment.
};

// A handle on a child. Destroying it leaves the child running. Exit codes are as a shell gives
// them: 128 plus the signal's number for a child that a signal ended.
class ChildProcess {
 public:
  // Runs the program `words[0]`, which is looked up in PATH. It inherits the environment, the
  // signal mask and the ignored signals. NOT_FOUND if there is no such program.
  static absl::StatusOr<ChildProcess> Spawn(const std::vector<std::string>& words,
                                            const SpawnOptions& options = {});

  // Runs `body` in a copy of this process, which must have a single thread. The copy starts with
  // all signals blocked, so that it can install its handlers before any arrives.
  static absl::StatusOr<ChildProcess> Fork(absl::FunctionRef<void()> body);

  ChildProcess(ChildProcess&&) = default;
  ChildProcess& operator=(ChildProcess&&) = default;

  pid_t pid() const { return pid_; }

  // The exit code, or nothing while the child runs.
  std::optional<int> Poll();
  int Wait();

  // Sends SIGKILL and waits. A group that would die with this process is killed whole, even if its
  // leader has exited already. It is safe to repeat.
  void Kill();

 private:
  ChildProcess(pid_t pid, bool kills_group) : pid_(pid), kills_group_(kills_group) {}

  std::optional<int> Reap(int options);

  pid_t pid_;
  bool kills_group_;
  std::optional<int> exit_code_;
};

// Replaces this process with the program. It returns only on failure, with Spawn's errors.
absl::Status Exec(const std::vector<std::string>& words);

}  // namespace planetrace
