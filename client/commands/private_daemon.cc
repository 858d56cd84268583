#include "client/commands/private_daemon.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/commands/job_environment.h"
#include "client/discovery/target.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"

extern char** environ;  // NOLINT(readability-redundant-declaration): only glibc declares it.

namespace planetrace {
namespace {

constexpr char kDaemonLogName[] = "daemon.log";
constexpr absl::Duration kDaemonPatience = absl::Seconds(20);
constexpr absl::Duration kDaemonPoll = absl::Milliseconds(2);

}  // namespace

absl::StatusOr<std::unique_ptr<PrivateDaemon>> PrivateDaemon::Start() {
  std::unique_ptr<PrivateDaemon> daemon(new PrivateDaemon);
  // $TMPDIR may be too long for a socket's path.
  ASSIGN_OR_RETURN(daemon->runtime_, TemporaryFolder::Create("/tmp"));
  ASSIGN_OR_RETURN(daemon->spool_, TemporaryFolder::Create());
  RETURN_IF_ERROR(daemon->Spawn());
  RETURN_IF_ERROR(daemon->AwaitSocket());
  return daemon;
}

absl::Status PrivateDaemon::Spawn() {
  int ends[2];
  if (pipe(ends) != 0) return ErrnoError("cannot start planetraced");
  const UniqueFd its_end(ends[0]);
  lifeline_ = UniqueFd(ends[1]);
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);

  const std::filesystem::path beside = OwnFolder() / "planetraced";
  const std::vector<std::string> words = {
      access(beside.c_str(), X_OK) == 0 ? beside.string() : "planetraced",
      "--runtime-dir=" + runtime_dir().string(), "--spool-dir=" + spool_->path().string(),
      "--exit-with-stdin"};
  const std::string log = runtime_dir() / kDaemonLogName;
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, its_end.get(), STDIN_FILENO);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  // In a process group of its own, so that it outlasts a Ctrl-C and collects the job's last events.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawnp(&pid_, words[0].c_str(), &files, &attributes,
                                 ArgumentVector(words).data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error == 0) return absl::OkStatus();
  pid_ = 0;
  return ErrnoError("cannot start planetraced, from beside planetrace or from PATH", error);
}

absl::Status PrivateDaemon::AwaitSocket() {
  const absl::Time give_up = absl::Now() + kDaemonPatience;
  for (; !IsListening(runtime_dir() / kClientSocketName); absl::SleepFor(kDaemonPoll)) {
    if (waitpid(pid_, nullptr, WNOHANG) != 0) pid_ = 0;
    if (pid_ != 0 && absl::Now() < give_up) continue;
    const std::string log = ReadFile(runtime_dir() / kDaemonLogName, 1 << 16).value_or("");
    return absl::UnavailableError(
        absl::StrCat("the private daemon did not start: ", absl::StripAsciiWhitespace(log)));
  }
  return absl::OkStatus();
}

PrivateDaemon::~PrivateDaemon() {
  if (pid_ == 0) return;
  lifeline_ = UniqueFd();
  const absl::Time give_up = absl::Now() + kDaemonPatience;
  for (; waitpid(pid_, nullptr, WNOHANG) == 0; absl::SleepFor(kDaemonPoll)) {
    if (absl::Now() > give_up) kill(pid_, SIGKILL);
  }
}

}  // namespace planetrace
