#include <memory>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "client/capture/cluster_capture.h"
#include "client/commands/cluster_flags.h"
#include "client/commands/progress_view.h"
#include "client/commands/recording.h"
#include "client/commands/terminal.h"
#include "proto/base/status.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

constexpr absl::Duration kLongestWait = absl::Hours(7 * 24);
constexpr int kMostSteps = 100'000;

struct CaptureFlags {
  std::optional<absl::Duration> duration;
  std::optional<absl::Duration> last;
  int steps = 0;
  std::optional<absl::Duration> delay;
  std::string at;
  std::optional<absl::Duration> prepare_timeout;
  RecordingFlags recording;
  ClusterFlags cluster;
};

// A time without a date is today's, and one without a zone is local.
absl::StatusOr<absl::Time> ParseStartTime(const std::string& text) {
  const absl::TimeZone zone = absl::LocalTimeZone();
  const std::string today = absl::FormatTime("%Y-%m-%d ", absl::Now(), zone);
  absl::Time time;
  for (const std::string& dated : {text, today + text}) {
    for (const char* format : {"%Y-%m-%d%ET%H:%M", "%Y-%m-%d %H:%M"}) {
      for (const char* ending : {"", ":%E*S", " %Ez", ":%E*S %Ez", " UTC", ":%E*S UTC"}) {
        const bool is_utc = absl::EndsWith(ending, "UTC");
        if (absl::ParseTime(absl::StrCat(format, ending), dated,
                            is_utc ? absl::UTCTimeZone() : zone, &time, nullptr)) {
          return time;
        }
      }
    }
  }
  if (absl::ParseTime("@%s", text, &time, nullptr)) return time;
  return absl::InvalidArgumentError(absl::StrCat(
      "--at: '", text, "' is not a time: write it like 14:30, 14:30:05 or 2027-01-31T14:30:00Z"));
}

absl::StatusOr<absl::Time> EarliestStart(const CaptureFlags& flags, absl::Time now) {
  if (flags.at.empty()) return now + flags.delay.value_or(absl::ZeroDuration());
  if (flags.delay) return absl::InvalidArgumentError("give --at or --delay, not both");
  ASSIGN_OR_RETURN(const absl::Time at, ParseStartTime(flags.at));
  if (at >= now) return at;
  return absl::InvalidArgumentError(
      absl::StrCat("--at ", flags.at, " has passed: it is now ",
                   absl::FormatTime("%Y-%m-%d %H:%M:%S %Z", now, absl::LocalTimeZone())));
}

absl::Status CheckLast(const CaptureFlags& flags) {
  if (*flags.last <= absl::ZeroDuration() || *flags.last > kLongestWait) {
    return absl::InvalidArgumentError("--last must be more than 0, and at most 7 days");
  }
  if (flags.delay || !flags.at.empty()) {
    return absl::InvalidArgumentError(
        "--last counts back from now, so it takes no --at or --delay");
  }
  const v1::CaptureOptions options = flags.recording.Options();
  if (!flags.duration && (options.python() || options.torch())) {
    return absl::InvalidArgumentError(
        "the history holds no calls or operators: add -d to record them from now on, or leave out "
        "--python and --torch");
  }
  return absl::OkStatus();
}

absl::Status CheckSteps(const CaptureFlags& flags) {
  if (flags.last) {
    return absl::InvalidArgumentError(
        "give --steps or --last, not both: --steps records steps that are yet to come");
  }
  if (flags.recording.no_steps)
    return absl::InvalidArgumentError("give --steps or --no-steps, not both");
  return absl::OkStatus();
}

absl::StatusOr<ClusterPlan> PlanOf(const CaptureFlags& flags) {
  const ConnectionFlags& connection = flags.cluster.connection;
  ClusterPlan plan{.options = flags.recording.Options(),
                   .duration = flags.duration.value_or(absl::Seconds(5)),
                   .prepare_timeout = flags.prepare_timeout.value_or(connection.timeout()),
                   .timeout = connection.timeout(),
                   .lease = std::max(3 * connection.timeout(), absl::Seconds(3)),
                   .via = connection.dial.via};
  const absl::Time now = absl::FromUnixNanos(ClientNowNs());
  ASSIGN_OR_RETURN(const absl::Time start, EarliestStart(flags, now));
  if (*plan.duration <= absl::ZeroDuration() || plan.prepare_timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("--duration and --prepare-timeout must be more than 0");
  }
  if (std::max({*plan.duration, start - now, plan.prepare_timeout}) > kLongestWait) {
    return absl::OutOfRangeError("a capture lasts, and is waited for, at most 7 days");
  }
  if (start > now) plan.not_before_ns = absl::ToUnixNanos(start);
  if (flags.steps != 0) {
    RETURN_IF_ERROR(CheckSteps(flags));
    plan.steps = flags.steps;
    plan.duration = flags.duration;
  }
  if (flags.last) {
    RETURN_IF_ERROR(CheckLast(flags));
    plan.last = flags.last;
    plan.duration = flags.duration;
  }
  return plan;
}

int CaptureHosts(const CaptureFlags& flags) {
  absl::StatusOr<ClusterPlan> plan = PlanOf(flags);
  if (!plan.ok()) return UsageErrorOrFailure(plan.status());
  absl::StatusOr<Cluster> cluster = OpenCluster(flags.cluster, flags.cluster.NamesProcesses());
  if (!cluster.ok()) return UsageErrorOrFailure(cluster.status());
  plan->filter = cluster->filter;
  plan->outlives_client = cluster->private_daemon == nullptr;

  std::optional<ProgressView> view(plan->not_before_ns);
  const absl::StatusOr<SessionFolder> folder = flags.recording.CreateFolder();
  if (!folder.ok()) return Failure(folder.status());
  const auto manifest = CaptureCluster(*plan, std::move(cluster->hosts), *folder, *view);
  view.reset();
  if (!manifest.ok()) return Failure(manifest.status());
  return ConcludeSession(*manifest, folder->path(), flags.recording.logdir);
}

}  // namespace

void AddCaptureCommand(Program& program) {
  auto flags = std::make_shared<CaptureFlags>();
  Command command(
      program, "capture", "Record the same seconds on every host",
      "  planetrace capture -d 5s -o run1\n"
      "  planetrace capture --last 60s -o run1    # what has already happened\n"
      "  planetrace capture --steps 5 -o run1     # the same whole steps on every rank\n"
      "  planetrace capture 'gpu[01-16]' -d 5s -o run1 --logdir logs --torch\n"
      "  planetrace capture --pid 4242 -o run1                # a job that has no agent\n"
      "  planetrace capture --slurm-job 4242 --rank 0-7 --at 14:30 -o run1\n"
      "  planetrace capture --selector app=train -n ml -o run1\n"
      "  planetrace capture node1 xla://node2:9999 -o run1    # with a JAX job's server\n"
      "  planetrace capture --via localhost:7431 --hosts-file hosts -o run1");
  command.Option("-d,--duration", flags->duration, "How long to record (5s)")
      .Option("--last", flags->last, "Begin this long ago, from the daemons' history; -d goes on")
      .Option("--steps", flags->steps, "Record this many whole steps; -d is then the longest wait")
      .Between(1, kMostSteps)
      .Option("--delay", flags->delay, "Open the window this long from now")
      .Option("--at", flags->at, "Open it at this time of this machine, like 14:30:05")
      .Placeholder("WHEN")
      .Option("--prepare-timeout", flags->prepare_timeout,
              "How long hosts and tracers may take to get ready (--timeout)");
  flags->recording.AddTo(command);
  flags->cluster.AddTo(command);
  command.Run([flags] { return CaptureHosts(*flags); });
}

}  // namespace planetrace
