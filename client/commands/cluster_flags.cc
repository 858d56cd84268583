#include "client/commands/cluster_flags.h"

#include <cstring>
#include <set>

#include "client/commands/reporting.h"
#include "client/commands/terminal.h"
#include "client/transport/pod_daemons.h"
#include "proto/base/address.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr int kMaxListedNumbers = 65536;

// Lists like "0,4-7".
absl::Status ParseNumbers(const std::vector<std::string>& lists, absl::string_view flag,
                          google::protobuf::RepeatedField<int32_t>& numbers) {
  ASSIGN_OR_RETURN(const auto ranges, ParseRanges(lists, flag));
  for (const auto& [first, last] : ranges) {
    if (last - first >= kMaxListedNumbers - numbers.size()) {
      return absl::OutOfRangeError(absl::StrCat(flag, " takes at most 65,536 numbers"));
    }
    for (int32_t step = 0; step <= last - first; ++step) numbers.Add(first + step);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::ProcessFilter> FilterOf(const ClusterFlags& flags) {
  v1::ProcessFilter filter;
  RETURN_IF_ERROR(ParseNumbers(flags.pids, "--pid", *filter.mutable_pids()));
  RETURN_IF_ERROR(ParseNumbers(flags.ranks, "--rank", *filter.mutable_ranks()));
  if (const RE2 regex(flags.command_regex, RE2::Quiet); !regex.ok()) {
    return absl::InvalidArgumentError("--command is not a regular expression: " + regex.error());
  }
  filter.set_command_regex(flags.command_regex);
  return filter;
}

// Once, though `watch` looks for its hosts again and again.
void NoteEndedJob(const std::string& job) {
  static std::set<std::string> noted;
  if (!noted.insert(job).second) return;
  PrintDiagnostic("The Slurm job " + job +
                  " is not running. `why` and `capture --last` read what the daemons' history "
                  "still has of it.");
}

}  // namespace

void ConnectionFlags::AddTo(Command& command) {
  command.Group("Connection")
      .Option("--via", dial.via, "Reach the hosts through this daemon, which has --relay-to")
      .Placeholder("HOST")
      .Option("--timeout", given_timeout, "How long a silent host is waited for (10s)")
      .Option("--token-file", dial.token_file, "The daemons' token ($PLANETRACE_TOKEN)")
      .Placeholder("FILE")
      .Flag("--tls", dial.tls, "Use TLS and trust this system's CAs; the next four imply TLS")
      .Option("--tls-ca", dial.tls_ca, "Trust daemons that this CA has signed")
      .Placeholder("FILE")
      .Option("--tls-cert", dial.tls_cert, "A client certificate")
      .Placeholder("FILE")
      .Option("--tls-key", dial.tls_key, "Its private key")
      .Placeholder("FILE")
      .Option("--tls-name", dial.tls_name, "The name in the daemons' certificates (each host's)")
      .Placeholder("NAME")
      .Flag("--via-no-tls", dial.via_no_tls, "Use TLS to the hosts, but not to the relay itself");
}

absl::Duration ConnectionFlags::timeout() const {
  return std::clamp(given_timeout.value_or(absl::Seconds(10)), absl::Milliseconds(100),
                    absl::Hours(24));
}

void ClusterFlags::AddTo(Command& command) {
  command.Operands("[HOST...]", sources.lists)
      .Group("Hosts (HOST is NAME, NAME:PORT, [::1]:PORT or gpu[01-16]; none: this machine)")
      .Option("--hosts-file,--hostfile", sources.files, "A file of hosts, such as MPI's")
      .Placeholder("FILE")
      .Option("--slurm-job", sources.slurm_jobs, "A Slurm job alone: 42, 42_3, 42_* or 42+1")
      .Placeholder("ID")
      .Option("--dns", sources.dns_names, "Every address behind this name")
      .Placeholder("NAME")
      .Option("--port", sources.default_port, "The port of hosts that name none (7431)")
      .Between(1, 65535)
      .Group("Kubernetes pods, reached through kubectl")
      .Option("-l,--selector", pods.selectors, "The pods with these labels, like app=train")
      .Placeholder("LABELS")
      .Option("-n,--namespace", pods.kube_namespace, "Their namespace (the context's)")
      .Placeholder("NAME")
      .Option("--context", pods.context, "The kubeconfig context (the current one)")
      .Placeholder("NAME")
      .Group("Processes (all, unless these narrow them down)")
      .Option("--pid", pids, "Process ids, as `ps` shows them; also those with no agent")
      .Placeholder("LIST")
      .Option("--rank", ranks, "Ranks, like 0,4-7")
      .Placeholder("LIST")
      .Option("--command", command_regex, "Found in the command line, also of Python with no agent")
      .Placeholder("REGEX")
      .Flag("--no-daemon", no_daemon, "Read them from outside, without this machine's daemon");
  connection.AddTo(command);
}

ClusterPlan PlanFor(const Cluster& cluster, const ConnectionFlags& connection) {
  return {.filter = cluster.filter,
          .prepare_timeout = connection.timeout(),
          .timeout = connection.timeout(),
          .lease = std::max(3 * connection.timeout(), absl::Seconds(3)),
          .via = connection.dial.via,
          .outlives_client = cluster.private_daemon == nullptr};
}

absl::StatusOr<Cluster> OpenCluster(const ClusterFlags& flags, bool may_start_daemon) {
  RaiseDescriptorLimit();
  Cluster cluster;
  ASSIGN_OR_RETURN(cluster.filter, FilterOf(flags));
  ASSIGN_OR_RETURN(const auto dialer, Dialer::Create(flags.connection.dial));
  ASSIGN_OR_RETURN(const SlurmJobs slurm,
                   FindSlurmJobs(flags.sources.slurm_jobs, flags.connection.timeout()));
  for (const std::string& job : slurm.ended) NoteEndedJob(job);
  cluster.filter.mutable_slurm_jobs()->Add(slurm.ids.begin(), slurm.ids.end());
  const auto resolve = [&](const std::string& name) { return dialer->ResolveAll(name); };
  ASSIGN_OR_RETURN(std::vector<Target> targets,
                   DiscoverTargets(flags.sources, slurm.nodes, resolve));
  if (targets.empty() && !flags.connection.dial.via.empty()) {
    return absl::InvalidArgumentError("--via needs the hosts that it is to reach");
  }
  ASSIGN_OR_RETURN(const std::vector<Target> pods,
                   FindPods(flags.pods, flags.sources.default_port, flags.connection.timeout()));
  targets.insert(targets.end(), pods.begin(), pods.end());
  if (flags.no_daemon && !(may_start_daemon && targets.empty())) {
    return absl::InvalidArgumentError(
        "--no-daemon is for why, stacks and capture with --pid or --command, and for ps --all, on "
        "this machine");
  }
  if (targets.empty()) {
    Target& local = targets.emplace_back(LocalTarget());
    const std::string socket_path = local.address.substr(strlen(kUnixScheme));
    if (may_start_daemon && (flags.no_daemon || !IsListening(socket_path))) {
      ASSIGN_OR_RETURN(cluster.private_daemon, PrivateDaemon::Start());
      local.address =
          kUnixScheme + (cluster.private_daemon->runtime_dir() / kClientSocketName).string();
    }
  }
  cluster.hosts = dialer->Dial(targets);
  const std::vector<std::string> unsure =
      LinkPodsToOwnDaemons(cluster.hosts, *dialer, flags.connection.timeout());
  if (!unsure.empty()) {
    cluster.warning = absl::StrCat(
        "the daemon of ", unsure.front(),
        unsure.size() > 1 ? ", and of " + Plural(unsure.size() - 1, "more pod") + "," : "",
        " may be another pod's, since hostNetwork shares the node's ports: start planetraced with "
        "--pod NAMESPACE/NAME");
    PrintDiagnostic("planetrace: warning: " + cluster.warning);
  }
  return cluster;
}

int UsageErrorOrFailure(const absl::Status& status) {
  const bool is_usage = absl::IsInvalidArgument(status) || absl::IsOutOfRange(status);
  return is_usage ? UsageError(status.message()) : Failure(status);
}

}  // namespace planetrace
