// Runs the tools that know where the hosts are: kubectl and Slurm's.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/child_process.h"
#include "proto/base/file.h"

namespace planetrace {

// The shell's exit code for a program that it cannot find.
inline constexpr int kCommandNotFound = 127;

struct CommandResult {
  int exit_code = 0;
  std::string output;
};

enum class StandardError { kShown, kHidden };

// Runs a command and returns up to `max_bytes` of its output. It keeps the terminal, so that it can
// ask the user to log in. `timeout` is the user's --timeout: after twice that, the command is
// killed and the result is DEADLINE_EXCEEDED.
absl::StatusOr<CommandResult> RunCommand(const std::vector<std::string>& words, size_t max_bytes,
                                         absl::Duration timeout,
                                         StandardError errors = StandardError::kShown);

// A command that Ctrl-C does not reach. It and its children are killed when this object is
// destroyed, or when this process ends in any way.
class BackgroundCommand {
 public:
  static absl::StatusOr<std::unique_ptr<BackgroundCommand>> Start(
      const std::vector<std::string>& words);
  BackgroundCommand(const BackgroundCommand&) = delete;
  BackgroundCommand& operator=(const BackgroundCommand&) = delete;
  ~BackgroundCommand() { child_.Kill(); }

  bool IsRunning();
  // The last whole lines of its standard output and error.
  std::vector<std::string> LastLines() const;

 private:
  BackgroundCommand(ChildProcess child, File output)
      : child_(std::move(child)), output_(std::move(output)) {}

  ChildProcess child_;
  File output_;
};

}  // namespace planetrace
