#include <memory>

#include "client/capture/cluster_capture.h"
#include "client/commands/cluster_flags.h"
#include "client/commands/deferred_stop.h"
#include "client/commands/progress_view.h"
#include "client/commands/terminal.h"
#include "client/session/fold_lines.h"
#include "client/stacks/stack_formats.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"

namespace planetrace {
namespace {

// A daemon ends the capture as soon as each process has given its stacks. This is for those that
// give none.
constexpr absl::Duration kLongestLook = absl::Seconds(5);

struct StacksFlags {
  bool json = false;
  bool idle = false;
  ClusterFlags cluster;
};

ClusterPlan PlanOfLook(const ConnectionFlags& connection, const Cluster& cluster) {
  ClusterPlan plan{.filter = cluster.filter,
                   .duration = std::min(connection.timeout() / 2, kLongestLook),
                   .awaits_silent_hosts = false,
                   .prepare_timeout = connection.timeout(),
                   .timeout = connection.timeout(),
                   .via = connection.dial.via,
                   .outlives_client = false};
  // Without a duration, a new daemon does not wait for agents to find it. None can find this one.
  if (cluster.private_daemon != nullptr) plan.duration.reset();
  plan.options.set_only_samples(true);
  plan.options.set_no_counters(true);
  // These keep a daemon that does not know `only_samples` from attaching its tracers.
  plan.options.set_no_gpu(true);
  plan.options.set_no_nccl(true);
  return plan;
}

// A daemon that takes samples calls no process complete that gave none.
void ExplainOlderDaemon(v1::Host& host) {
  const auto is_complete_but_empty = [](const v1::Process& process) {
    return process.status() == kComplete && process.samples() == 0;
  };
  if (std::ranges::none_of(host.processes(), is_complete_but_empty)) return;
  host.clear_reason();
  Degrade(host, kFailed, "its planetraced is too old to take stack samples: upgrade it");
  for (v1::Process& process : *host.mutable_processes()) {
    process.clear_notes();
    Degrade(process, kFailed, "its daemon is too old");
  }
}

int PrintStacks(const StacksFlags& flags, std::span<const ThreadStack> threads,
                v1::Manifest manifest) {
  for (v1::Host& host : *manifest.mutable_hosts()) ExplainOlderDaemon(host);
  const std::vector<StackGroup> groups = GroupStacks(threads);
  if (flags.json) {
    PrintVerbatim(StacksAsJson(groups, manifest));
  } else {
    for (const std::string& line : StacksAsLines(groups, flags.idle)) PrintResult(line);
  }
  PrintFolded(ReasonsAndNotesOf(manifest));
  PrintFolded({manifest.warnings().begin(), manifest.warnings().end()}, "planetrace: ");
  return groups.empty() ? Failure(absl::UnknownError("no process gave a stack"))
                        : ExitCodeOf(manifest);
}

int ShowStacks(const StacksFlags& flags) {
  absl::StatusOr<Cluster> cluster = OpenCluster(flags.cluster, flags.cluster.NamesProcesses());
  if (!cluster.ok()) return UsageErrorOrFailure(cluster.status());
  if (!std::ranges::all_of(cluster->hosts, [](auto& host) { return host.link->IsDaemon(); })) {
    return UsageError("an xla:// server gives no stacks: name the host's planetraced");
  }
  const absl::StatusOr<TemporaryFolder> scratch = TemporaryFolder::Create();
  if (!scratch.ok()) return Failure(scratch.status());
  const ClusterPlan plan = PlanOfLook(flags.cluster.connection, *cluster);
  BriefProgress observer("Reading stacks");
  std::optional<DeferredStop> deferred_stop(std::in_place);
  const absl::StatusOr<v1::Manifest> manifest = CaptureCluster(
      plan, std::move(cluster->hosts), SessionFolder::Reopen(scratch->path()), observer);
  deferred_stop.reset();
  if (!manifest.ok()) return Failure(manifest.status());
  if (manifest->start_ns() == 0) return PrintStacks(flags, {}, *manifest);
  absl::StatusOr<Session> session = Session::Open(scratch->path());
  if (!session.ok()) return Failure(session.status());
  const LastStacks stacks(*session);
  return PrintStacks(flags, stacks.threads(), session->manifest());
}

}  // namespace

void AddStacksCommand(Program& program) {
  auto flags = std::make_shared<StacksFlags>();
  Command command(program, "stacks", "Show what every thread is doing now, like ranks grouped",
                  "  planetrace stacks\n"
                  "  planetrace stacks 'gpu[01-16]' --json\n"
                  "  planetrace stacks --pid 4242          # also with no agent and no daemon\n"
                  "  planetrace stacks --command train.py");
  command.Flag("--json", flags->json, "Print groups[] with their ranks, state and frames")
      .Flag("--idle", flags->idle, "Also show the threads that only wait for work");
  flags->cluster.AddTo(command);
  command.Run([flags] { return ShowStacks(*flags); });
}

}  // namespace planetrace
