// Runs the tools that know where the hosts are: kubectl and squeue.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/file.h"

namespace planetrace {

inline constexpr int kCommandNotFound = 127;

struct CommandResult {
  int exit_code = 0;
  std::string output;
};

enum class Complaints { kShown, kHidden };

// Waits for a command. It keeps the terminal, so that it can ask the user to log in. `timeout` is
// the user's --timeout: after twice that the command is killed, with DEADLINE_EXCEEDED.
absl::StatusOr<CommandResult> RunCommand(const std::vector<std::string>& words, size_t max_bytes,
                                         absl::Duration timeout,
                                         Complaints complaints = Complaints::kShown);

// A command that Ctrl-C does not reach, and that ends, children and all, with this object or this
// process, even when that is killed.
class BackgroundCommand {
 public:
  static absl::StatusOr<std::unique_ptr<BackgroundCommand>> Start(
      const std::vector<std::string>& words);
  BackgroundCommand(const BackgroundCommand&) = delete;
  BackgroundCommand& operator=(const BackgroundCommand&) = delete;
  ~BackgroundCommand();

  bool IsRunning();
  // The last whole lines of its standard output and error.
  std::vector<std::string> LastLines() const;

 private:
  BackgroundCommand(pid_t pid, File output) : pid_(pid), output_(std::move(output)) {}

  void End();

  pid_t pid_;
  File output_;
};

}  // namespace planetrace
