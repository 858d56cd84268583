#include "client/discovery/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/str_split.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

constexpr off_t kLastLinesBytes = 16 << 10;

bool HasTerminal() {
  const UniqueFd terminal(open("/dev/tty", O_RDONLY | O_CLOEXEC));
  return terminal.valid() && tcgetpgrp(terminal.get()) == getpgrp();
}

// Reads until the command exits. The pipe may stay open for longer, in a child of the command.
absl::StatusOr<CommandResult> AwaitCommand(const std::string& name, ChildProcess& child, int output,
                                           size_t max_bytes, absl::Duration timeout) {
  constexpr int kExitPollMs = 2;
  const int64_t deadline_ns = ClientNowNs() + absl::ToInt64Nanoseconds(timeout);
  std::string text;
  pollfd wait{.fd = output, .events = POLLIN};
  for (std::optional<int> exit_code; ClientNowNs() < deadline_ns;) {
    if (poll(&wait, 1, exit_code ? 0 : kExitPollMs) > 0) {
      char block[1 << 16];
      const ssize_t count = read(output, block, sizeof block);
      if (count > 0) text.append(block, count);
      if (count == 0) wait.fd = -1;
      if (text.size() <= max_bytes) continue;
      return absl::ResourceExhaustedError(
          absl::StrCat(name, " printed more than ", FormatBytes(max_bytes)));
    }
    // The pipe was found empty after the exit was seen, so all of the output is here.
    if (exit_code) return CommandResult{*exit_code, std::move(text)};
    exit_code = child.Poll();
  }
  return absl::DeadlineExceededError(absl::StrCat(
      name, " did not finish within ", FormatNanoseconds(absl::ToDoubleNanoseconds(timeout)),
      ": its cluster does not answer, or it waits for you to log in; try it by hand, or raise "
      "--timeout"));
}

}  // namespace

absl::StatusOr<CommandResult> RunCommand(const std::vector<std::string>& words, size_t max_bytes,
                                         absl::Duration timeout, StandardError errors) {
  ASSIGN_OR_RETURN(Pipe output, Pipe::Open());
  const UniqueFd null(errors == StandardError::kHidden ? open("/dev/null", O_WRONLY | O_CLOEXEC)
                                                       : -1);
  SpawnOptions options{.output = output.writer.get(), .errors = null.get()};
  std::vector<std::string> command = words;
  if (HasTerminal()) {
    // A shell starts it, as in the other case. So a missing tool is always kCommandNotFound, and a
    // wrapper script needs no "#!" line.
    command.insert(command.begin(), {"/bin/sh", "-c", R"(exec "$@")", "/bin/sh"});
  } else {
    // Nobody could be asked to log in, and a group lets the command's children be killed with it.
    options.group = ProcessGroup::kOwnAndDiesWithParent;
  }
  ASSIGN_OR_RETURN(ChildProcess child, ChildProcess::Spawn(command, options));
  output.writer = UniqueFd();
  absl::StatusOr<CommandResult> result =
      AwaitCommand(words[0], child, output.reader.get(), max_bytes, 2 * timeout);
  child.Kill();
  return result;
}

absl::StatusOr<std::unique_ptr<BackgroundCommand>> BackgroundCommand::Start(
    const std::vector<std::string>& words) {
  // A file, unlike a pipe, needs no thread to keep it from filling.
  ASSIGN_OR_RETURN(File output, File::Scratch("/tmp"));
  const SpawnOptions options{
      .output = output.fd(), .errors = output.fd(), .group = ProcessGroup::kOwnAndDiesWithParent};
  ASSIGN_OR_RETURN(ChildProcess child, ChildProcess::Spawn(words, options));
  return std::unique_ptr<BackgroundCommand>(
      new BackgroundCommand(std::move(child), std::move(output)));
}

bool BackgroundCommand::IsRunning() {
  if (!child_.Poll()) return true;
  child_.Kill();  // Its children may still run.
  return false;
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
