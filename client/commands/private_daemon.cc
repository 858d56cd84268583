#include "client/commands/private_daemon.h"

#include <fcntl.h>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/commands/job_environment.h"
#include "client/discovery/target.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

constexpr char kDaemonLogName[] = "daemon.log";
constexpr absl::Duration kDaemonTimeout = absl::Seconds(20);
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
  const std::filesystem::path beside = OwnFolder() / "planetraced";
  const std::vector<std::string> words = {
      access(beside.c_str(), X_OK) == 0 ? beside.string() : "planetraced",
      "--runtime-dir=" + runtime_dir().string(), "--spool-dir=" + spool_->path().string(),
      "--exit-with-stdin"};
  ASSIGN_OR_RETURN(Pipe input, Pipe::Open());
  ASSIGN_OR_RETURN(const File log,
                   File::Open(runtime_dir() / kDaemonLogName, O_WRONLY | O_CREAT, 0600));
  // In a process group of its own, it outlasts a Ctrl-C and collects the job's last events.
  absl::StatusOr<ChildProcess> process = ChildProcess::Spawn(words, {.input = input.reader.get(),
                                                                     .output = log.fd(),
                                                                     .errors = log.fd(),
                                                                     .group = ProcessGroup::kOwn});
  if (!process.ok()) {
    return {process.status().code(),
            absl::StrCat(process.status().message(), "; it must be beside planetrace or in PATH")};
  }
  process_ = *std::move(process);
  input_ = std::move(input.writer);
  return absl::OkStatus();
}

absl::Status PrivateDaemon::AwaitSocket() {
  const absl::Time deadline = absl::Now() + kDaemonTimeout;
  for (; !IsListening(runtime_dir() / kClientSocketName); absl::SleepFor(kDaemonPoll)) {
    if (!process_->Poll() && absl::Now() < deadline) continue;
    const std::string log = ReadFile(runtime_dir() / kDaemonLogName, 1 << 16).value_or("");
    return absl::UnavailableError(
        absl::StrCat("the private daemon did not start: ", absl::StripAsciiWhitespace(log)));
  }
  return absl::OkStatus();
}

PrivateDaemon::~PrivateDaemon() {
  if (!process_) return;
  input_ = UniqueFd();
  const absl::Time deadline = absl::Now() + kDaemonTimeout;
  for (; !process_->Poll(); absl::SleepFor(kDaemonPoll)) {
    if (absl::Now() > deadline) process_->Kill();
  }
}

}  // namespace planetrace
