#include <csignal>
#include <memory>

#include "absl/time/clock.h"
#include "client/capture/cluster_capture.h"
#include "client/commands/job_environment.h"
#include "client/commands/leftover_processes.h"
#include "client/commands/private_daemon.h"
#include "client/commands/recording.h"
#include "client/commands/signal_relay.h"
#include "client/commands/terminal.h"
#include "proto/base/child_process.h"
#include "proto/base/contract.h"
#include "proto/base/pending_files.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

struct RecordFlags {
  std::vector<std::string> command;
  RecordingFlags recording;
  JobFlags job;
};

// A launcher's helpers often end just after it does.
constexpr absl::Duration kLeftoverTimeout = absl::Seconds(2);
constexpr absl::Duration kLeftoverPoll = absl::Milliseconds(20);

// Starts the command once the window is open, and closes the window when it has exited.
class RecordedJob final : public CaptureObserver {
 public:
  explicit RecordedJob(const std::vector<std::string>& command) : command_(command) {}

  Action OnTick(const State& state) override {
    if (!child_ && TakeUnrelayedSignal() != 0) is_over_ = true;
    if (!is_over_ && !has_started_ && state.phase == Phase::kRecording) Start();
    if (child_ && child_->Poll()) Reap();
    if (!is_over_ && has_ended()) AwaitLeftovers();
    return is_over_ ? Action::kStop : Action::kContinue;
  }

  // Returns the command's exit code, as a shell gives it. If the capture has ended early, the
  // command is still running, and this waits for it.
  int Wait() {
    if (child_) Reap();
    return exit_code_;
  }

  // The daemon must outlive the capture.
  void set_daemon(const PrivateDaemon& daemon) { daemon_ = &daemon; }

  bool could_not_run() const { return could_not_run_; }
  bool has_ended() const { return has_started_ && !child_; }
  const std::set<pid_t>& leftovers() const { return leftovers_; }

 private:
  void Start() {
    has_started_ = true;
    absl::StatusOr<ChildProcess> child = ChildProcess::Spawn(command_);
    if (!child.ok()) {
      could_not_run_ = true;
      exit_code_ = CannotRun(child.status());
      return;
    }
    const pid_t pid = child->pid();
    child_ = *std::move(child);
    RelaySignalsTo(pid);
    if (const int missed = TakeUnrelayedSignal()) kill(pid, missed);
  }

  void Reap() {
    exit_code_ = child_->Wait();
    child_.reset();
    RelaySignalsTo(0);
    ended_ = absl::Now();
  }

  // The processes that the command left running get only a short time, since one of them may be a
  // server that never exits.
  void AwaitLeftovers() {
    leftovers_ = FindLeftoverProcesses(*daemon_);
    // A process shows no environment while it is in the middle of an exec.
    if (leftovers_.empty()) leftovers_ = FindLeftoverProcesses(*daemon_);
    is_over_ = leftovers_.empty() || absl::Now() - ended_ > kLeftoverTimeout;
    if (!is_over_) absl::SleepFor(kLeftoverPoll);
  }

  const std::vector<std::string>& command_;
  const PrivateDaemon* daemon_ = nullptr;
  std::optional<ChildProcess> child_;  // Set while the command runs.
  bool has_started_ = false;
  bool could_not_run_ = false;
  bool is_over_ = false;
  absl::Time ended_;
  int exit_code_ = 0;
  std::set<pid_t> leftovers_;
};

// The daemon's own advice, to start the job with `run`, does not apply here.
void ExplainIfNothingJoined(v1::Host& host) {
  // `record` has no filter. So if the download finished and the host failed with no process, the
  // cause can only be that no process joined.
  if (!host.processes().empty() || host.status() != kFailed || host.stream().unfinished()) return;
  host.set_reason(
      "the command used no CUDA, NVTX, Python or tracing API, or it cannot take the agent: it is "
      "statically linked or setuid, or clears its environment");
}

absl::StatusOr<v1::Manifest> RecordInto(SessionFolder folder, const RecordFlags& flags,
                                        RecordedJob& job) {
  const auto daemon = PrivateDaemon::Start();
  const auto dialer = Dialer::Create({});
  absl::Status status = daemon.ok() ? dialer.status() : daemon.status();
  if (status.ok()) {
    job.set_daemon(**daemon);
    setenv(kRuntimeDirVariable, (*daemon)->runtime_dir().c_str(), 1);
    setenv("PLANETRACE_WAIT_MS", "5000", 1);  // So that no process misses its first events.
    status = EnterJobEnvironment(flags.job);
  }
  if (!status.ok()) {
    folder.Discard();
    return status;
  }
  // The daemon ends with this process, so a lease could only cut off a job after Ctrl-Z.
  const ClusterPlan plan{.options = flags.recording.Options(),
                         .lease = absl::Hours(24 * 24),
                         .outlives_client = false};
  ASSIGN_OR_RETURN(v1::Manifest manifest,
                   CaptureCluster(plan, (*dialer)->Dial({LocalTarget()}), folder, job));
  if (!manifest.hosts(0).has_stream() || !job.has_ended()) return manifest;
  ExplainIfNothingJoined(*manifest.mutable_hosts(0));
  NoteLeftoverProcesses(job.leftovers(), manifest);
  RETURN_IF_ERROR(folder.Save(manifest));
  return manifest;
}

int RecordCommand(const RecordFlags& flags) {
  signal(SIGCHLD, SIG_DFL);  // Were it ignored, there would be no exit code to wait for.
  if (const absl::Status status = StartSignalRelay(flags.command); !status.ok()) {
    return Failure(status);
  }
  const absl::StatusOr<SessionFolder> folder = flags.recording.CreateFolder();
  if (!folder.ok()) return Failure(folder.status());
  RecordedJob job(flags.command);
  const absl::StatusOr<v1::Manifest> manifest = RecordInto(*folder, flags, job);
  const int job_code = job.Wait();
  if (job.could_not_run()) {
    unlink((folder->path() / SessionFolder::StreamName(0)).c_str());
    SessionFolder(*folder).Discard();
    return job_code;
  }
  // Standard output belongs to the command, whose results may be on their way to a file.
  dup2(STDERR_FILENO, STDOUT_FILENO);
  for (const int number : {SIGINT, SIGTERM}) signal(number, SIG_DFL);
  RemovePendingFilesOnSignals();
  const int own_code = manifest.ok()
                           ? ConcludeSession(*manifest, folder->path(), flags.recording.logdir)
                           : Failure(manifest.status());
  return job_code != 0 ? job_code : own_code;
}

}  // namespace

void AddRecordCommand(Program& program) {
  auto flags = std::make_shared<RecordFlags>();
  Command command(program, "record", "Capture one command from start to exit; needs no daemon",
                  "  planetrace record -o run1 -- ./my_job\n"
                  "  planetrace record -o run1 --logdir logs --torch -- python train.py");
  command.Rest("-- CMD...", flags->command);
  flags->job.AddTo(command);
  flags->recording.AddTo(command);
  command.Run([flags] { return RecordCommand(*flags); });
}

}  // namespace planetrace
