#include <atomic>
#include <bit>
#include <csignal>
#include <map>
#include <memory>

#include "absl/algorithm/container.h"
#include "absl/time/clock.h"
#include "client/capture/cluster_capture.h"
#include "client/commands/cluster_flags.h"
#include "client/commands/evidence.h"
#include "client/commands/progress_line.h"
#include "client/commands/terminal.h"
#include "client/session/fold_hosts.h"
#include "client/session/session.h"
#include "client/transport/survey.h"
#include "client/watch/incident_folder.h"
#include "client/watch/incident_hook.h"
#include "client/watch/incident_jobs.h"
#include "client/watch/watched_hosts.h"
#include "proto/base/history_reason.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/clock/client_clock.h"

namespace planetrace {
namespace {

constexpr absl::Duration kWatchTick = absl::Milliseconds(50);
constexpr absl::Duration kLeastPollPeriod = absl::Milliseconds(500);
constexpr absl::Duration kPollPeriodPerHost = absl::Milliseconds(5);
// A pod that is replaced has a new name, and a port-forward that has ended needs a new one.
constexpr absl::Duration kRediscoverWhileLost = absl::Seconds(10);
constexpr absl::Duration kRediscoverPeriod = absl::Minutes(1);
constexpr absl::Duration kDefaultBefore = absl::Minutes(1);
constexpr absl::Duration kLongestBefore = absl::Hours(24);
constexpr int kSaveTries = 3;
constexpr size_t kMaxRememberedSessions = 10'000;

std::atomic<int> watch_stop_requests = 0;

struct WatchFlags {
  std::string output;
  std::string exec;
  bool json = false;
  bool arguments = false;
  uint64_t max_bytes = uint64_t{2} << 30;
  std::optional<absl::Duration> before;
  DetailFlag detail;
  ClusterFlags cluster;
};

// The first request to stop lets a session that is being saved finish.
class QuietObserver : public CaptureObserver {
  Action OnTick(const State& /*state*/) override {
    return watch_stop_requests > 1 ? Action::kAbandon : Action::kContinue;
  }
};

// Fills in what the report on the incident's session finds first. Returns its gain and its advice,
// as lines to print.
absl::StatusOr<std::vector<std::string>> AddFirstFinding(Evidence& evidence, Incident& incident) {
  ASSIGN_OR_RETURN(Judged judged,
                   evidence.Judge(FolderName(incident.session), report::Format::kText));
  ASSIGN_OR_RETURN(judged, evidence.AddDetail(std::move(judged), report::Format::kText));
  const report::Report& result = judged.report;
  const std::set<std::string> jobs =
      JobsOfIncident(incident, *judged.profile, evidence.manifest().start_ns());
  std::vector<std::string> lines;
  for (const report::Finding& finding : result.findings) {
    if (!finding.job.empty() && !jobs.contains(finding.job)) continue;
    incident.finding = finding.summary;
    if (finding.speedup) lines.push_back(result.GainOf(finding));
    if (!finding.advice.empty()) lines.push_back("Advice: " + finding.advice);
    break;
  }
  return lines;
}

v1::ListProcessesRequest ProgressRequest(const v1::ProcessFilter& filter) {
  v1::ListProcessesRequest request;
  *request.mutable_filter() = filter;
  request.set_progress(true);
  return request;
}

class Watcher {
 public:
  Watcher(const WatchFlags& flags, Cluster cluster, IncidentFolder folder)
      : flags_(flags),
        cluster_(std::move(cluster)),
        folder_(std::move(folder)),
        hook_(flags.exec) {}

  int Run() {
    for (bool is_first = true; watch_stop_requests == 0; is_first = false) {
      const absl::Time began = Now();
      std::vector<v1::ListProcessesResponse> answers = Poll();
      const auto lacks_history = [](const auto& one) {
        return !one.daemon_id().empty() && !one.has_history();
      };
      if (is_first && absl::c_all_of(answers, lacks_history)) return kExitFailed;
      if (is_first) {
        PrintDiagnostic(absl::StrCat("Watching ", Plural(answers.size(), "host"),
                                     ", and saving into ", flags_.output, "; Ctrl-C stops"));
      }
      const absl::Duration period =
          std::max(kLeastPollPeriod, kPollPeriodPerHost * static_cast<int64_t>(answers.size()));
      // The moment of asking, since the poll may have waited a little for a slow host.
      const int64_t asked_ns = absl::ToUnixNanos(began);
      for (Incident& incident :
           detector_.Observe(hosts_.Read(std::move(answers), asked_ns), asked_ns)) {
        if (incident.id > last_id_) {
          Handle(std::move(incident));
        } else {
          CountRepeats(incident);
        }
      }
      RediscoverIfDue();
      do {
        Tick();
      } while (watch_stop_requests == 0 && Now() < began + period);
    }
    while (hook_.is_running() && watch_stop_requests == 1) Tick();
    return kExitComplete;
  }

 private:
  static absl::Time Now() { return absl::FromUnixNanos(ClientNowNs()); }

  void Tick() {
    for (const std::string& failure : hook_.Poll(ClientNowNs())) Warn(failure);
    absl::SleepFor(kWatchTick);
  }
  static void Warn(absl::string_view text) { PrintDiagnostic(absl::StrCat("planetrace: ", text)); }

  // Says when a host's state changes, and not at every poll.
  std::vector<v1::ListProcessesResponse> Poll() {
    auto answers = survey_.Poll(cluster_.hosts);
    std::vector<std::string> warnings;
    std::vector<std::string> returned;
    std::map<std::string, std::string> daemon_ids;
    lost_hosts_.clear();
    for (const v1::ListProcessesResponse& answer : answers) {
      const v1::Host& host = answer.host();
      if (host.status() == kSkipped) continue;
      const std::string& id = daemon_ids[host.address()] = answer.daemon_id();
      if (id.empty()) lost_hosts_[host.address()] = host.reason();
      const auto before = daemon_ids_.find(host.address());
      if (before != daemon_ids_.end() && before->second == id) continue;
      if (id.empty()) {
        warnings.push_back(absl::StrCat(host.name(), ": ", host.reason(), "; trying again"));
      } else if (!answer.has_history()) {
        warnings.push_back(absl::StrCat(host.name(), ": ", kNoHistoryReason));
      } else if (before != daemon_ids_.end()) {
        returned.push_back(host.name());
      }
    }
    PrintFolded(warnings, "planetrace: ");
    if (!returned.empty()) {
      PrintDiagnostic(BriefHosts(returned) +
                      (returned.size() == 1 ? " answers again" : " answer again"));
    }
    daemon_ids_ = std::move(daemon_ids);
    summary_kept_ = flags_.detail.SummaryKept(cluster_, answers);
    return answers;
  }

  void RediscoverIfDue() {
    if (Now() - discovered_ < (lost_hosts_.empty() ? kRediscoverPeriod : kRediscoverWhileLost))
      return;
    absl::StatusOr<Cluster> cluster = OpenCluster(flags_.cluster);
    discovered_ = Now();
    const std::string error = MessageOf(cluster.status());
    if (std::exchange(discovery_error_, error) != error && !cluster.ok()) {
      Warn(error + "; going on with the hosts that are known");
    }
    if (cluster.ok()) cluster_ = *std::move(cluster);
  }

  absl::Status Save(Incident& incident, std::optional<Evidence>& evidence) {
    ClusterPlan plan = PlanFor(cluster_, flags_.cluster.connection);
    plan.last =
        Now() - absl::FromUnixNanos(incident.time_ns) + flags_.before.value_or(kDefaultBefore);
    plan.options.set_arguments(flags_.arguments);
    plan.summary_kept = summary_kept_;
    plan.lost_hosts = lost_hosts_;
    ASSIGN_OR_RETURN(const SessionFolder folder, folder_.NewSession(incident));
    QuietObserver observer;
    ASSIGN_OR_RETURN(const v1::Manifest manifest,
                     CaptureCluster(plan, cluster_.hosts, folder, observer));
    if (manifest.start_ns() == 0) return absl::UnavailableError(manifest.hosts(0).reason());
    incident.session = folder.path();
    evidence.emplace(folder.path(), manifest, cluster_, plan.timeout);
    evidence->NoteKeptIn(folder.path());
    return absl::OkStatus();
  }

  void Handle(Incident incident) {
    last_id_ = incident.id;
    std::optional<Evidence> evidence;
    absl::Status saved = Save(incident, evidence);
    for (int tries = 1; !saved.ok() && tries < kSaveTries && watch_stop_requests == 0; ++tries) {
      absl::SleepFor(kLeastPollPeriod);
      saved = Save(incident, evidence);
    }
    std::vector<std::string> gain_and_advice;
    if (saved.ok()) {
      const absl::StatusOr<std::vector<std::string>> lines = AddFirstFinding(*evidence, incident);
      if (lines.ok()) gain_and_advice = *lines;
      saved.Update(lines.status());
      saved.Update(IncidentFolder::Describe(incident));
      for (const std::filesystem::path& removed : folder_.MakeRoom(incident.session)) {
        PrintDiagnostic(absl::StrCat("Removed ", removed.string(), " to stay within --max-size"));
      }
    }
    Print(incident, gain_and_advice);
    if (!saved.ok()) Warn("this incident was not saved in full: " + MessageOf(saved));
    if (!flags_.exec.empty()) {
      if (const absl::Status run = hook_.Start(incident, ClientNowNs()); !run.ok())
        Warn(MessageOf(run));
    }
    if (handled_.size() == kMaxRememberedSessions) handled_.erase(handled_.begin());
    // Those that came with it are announced like later ones.
    (handled_[incident.id] = incident).repeats = 0;
    if (incident.repeats != 0) CountRepeats(incident);
  }

  void CountRepeats(const Incident& incident) {
    const auto found = handled_.find(incident.id);
    if (found == handled_.end()) return;
    Incident& handled = found->second;
    // Said when the count has doubled, so that a checkpoint a minute does not fill the screen.
    if (std::bit_width(std::exchange(handled.repeats, incident.repeats)) <
        std::bit_width(incident.repeats)) {
      PrintDiagnostic(absl::StrCat(Plural(incident.repeats, "repeat"), " or consequence",
                                   incident.repeats == 1 ? "" : "s", " of: ", handled.summary));
    }
    if (const absl::Status status = IncidentFolder::Describe(handled); !status.ok()) {
      Warn(MessageOf(status));
    }
  }

  void Print(const Incident& incident, const std::vector<std::string>& gain_and_advice) const {
    if (flags_.json) {
      PrintVerbatim(IncidentAsJson(incident) + "\n");
    } else {
      const std::string time = absl::FormatTime(
          "%Y-%m-%d %H:%M:%S", absl::FromUnixNanos(incident.time_ns), absl::LocalTimeZone());
      PrintResult(absl::StrCat(time, "  ", NameOf(incident.kind), " in job ", incident.job, ": ",
                               incident.summary));
      if (!incident.finding.empty()) PrintResult("  " + incident.finding);
      for (const std::string& line : gain_and_advice) PrintResult("  " + line);
      if (!incident.session.empty())
        PrintResult("  planetrace report " + ShellWord(incident.session));
    }
    fflush(stdout);
  }

  const WatchFlags& flags_;
  Cluster cluster_;
  const IncidentFolder folder_;
  IncidentHook hook_;
  RepeatedSurvey survey_{ProgressRequest(cluster_.filter), flags_.cluster.connection.timeout()};
  WatchedHosts hosts_;
  IncidentDetector detector_{ClientNowNs()};
  absl::Time discovered_ = Now();
  std::string discovery_error_;
  // By the host's address. An id is empty while the host does not answer.
  std::map<std::string, std::string> daemon_ids_;
  uint32_t summary_kept_ = 0;
  std::map<std::string, std::string> lost_hosts_;  // As ClusterPlan has them.
  uint64_t last_id_ = 0;
  std::map<uint64_t, Incident> handled_;
};

int WatchHosts(const WatchFlags& flags) {
  if (flags.before && *flags.before > kLongestBefore) return UsageError("--before is at most 24h");
  absl::StatusOr<Cluster> cluster = OpenCluster(flags.cluster);
  if (!cluster.ok()) return UsageErrorOrFailure(cluster.status());
  absl::StatusOr<IncidentFolder> folder = IncidentFolder::Open(flags.output, flags.max_bytes);
  if (!folder.ok()) return Failure(folder.status());
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int /*number*/) { ++watch_stop_requests; });
  }
  SurviveSignal(SIGPIPE);  // Losing the terminal must not lose later incidents.
  ShowProgress(false);
  return Watcher(flags, *std::move(cluster), *std::move(folder)).Run();
}

}  // namespace

void AddWatchCommand(Program& program) {
  auto flags = std::make_shared<WatchFlags>();
  Command command(
      program, "watch", "Wait, and save the history at each hang, death and slow step",
      "  planetrace watch -o incidents\n"
      "  planetrace watch --slurm-job 4242 -o incidents --json\n"
      "  planetrace watch -l app=train -o incidents --exec 'notify \"$PLANETRACE_SUMMARY\"'");
  command.Option("-o,--output", flags->output, "The folder that gets a session for each incident")
      .Placeholder("DIR")
      .Required()
      .Option("--before", flags->before, "How much of the time before an incident is saved (1min)")
      .Bytes("--max-size", flags->max_bytes, "Remove the oldest sessions beyond this (2GiB)")
      .Option("--exec", flags->exec, "Run this in sh for each, with the facts in PLANETRACE_*")
      .Placeholder("CMD")
      .Flag("--json", flags->json, "Print a line of JSON for each")
      .Flag("--arguments", flags->arguments, "Save whole command lines, which may hold secrets");
  flags->detail.AddTo(command);
  flags->cluster.AddTo(command);
  command.Run([flags] { return WatchHosts(*flags); });
}

}  // namespace planetrace
