#include "client/commands/inquiry.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "client/capture/cluster_capture.h"
#include "client/commands/look_choice.h"
#include "client/commands/progress_view.h"
#include "client/commands/terminal.h"
#include "client/transport/survey.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr absl::Duration kShortestLiveLook = absl::Seconds(5);
constexpr absl::Duration kLongestLiveLook = absl::Minutes(1);
constexpr size_t kMaxReasonsPrinted = 8;

constexpr char kNothingToLookAt[] =
    "there is nothing to look at. Start the job with `planetrace run -- COMMAND` beside a "
    "`planetraced --history 5min`, or name a running process with --pid: `planetrace ps --all` "
    "lists them";

// Leaves signals alone: reading the past takes a moment, and Ctrl-C then ends the command.
class PastObserver final : public CaptureObserver {
  Action OnTick(const State& /*state*/) override { return Action::kContinue; }
};

absl::Status NothingToLookAt(const std::vector<std::string>& reasons) {
  for (size_t i = 0; i < std::min(reasons.size(), kMaxReasonsPrinted); ++i) {
    PrintDiagnostic(reasons[i]);
  }
  if (reasons.size() > kMaxReasonsPrinted) {
    PrintDiagnostic(absl::StrCat("and ", reasons.size() - kMaxReasonsPrinted, " more"));
  }
  return absl::NotFoundError(kNothingToLookAt);
}

std::vector<std::string> ReasonsOf(const v1::Manifest& manifest) {
  std::vector<std::string> reasons;
  for (const v1::Host& host : manifest.hosts()) {
    if (!host.reason().empty()) reasons.push_back(host.name() + ": " + host.reason());
    for (const v1::Process& process : host.processes()) {
      if (process.reason().empty()) continue;
      reasons.push_back(absl::StrCat(host.name(), " pid ", process.pid(), ": ", process.reason()));
    }
  }
  reasons.insert(reasons.end(), manifest.warnings().begin(), manifest.warnings().end());
  return reasons;
}

class Inquiry {
 public:
  Inquiry(const ClusterFlags& flags, const Cluster& cluster, const InquiryRequest& request)
      : flags_(flags),
        cluster_(cluster),
        request_(request),
        plan_(PlanFor(cluster, flags.connection)) {}

  absl::StatusOr<report::Report> Run() {
    if (request_.last || request_.duration) {
      plan_.last = request_.last;
      plan_.duration = request_.duration;
      return CaptureAndJudge();
    }
    RETURN_IF_ERROR(Survey());
    if (hosts_with_history_ == 0) return LookLive(std::nullopt);

    plan_.last = ChoosePastAndSaySo();
    RETURN_IF_ERROR(Capture());
    if (ExitCodeOf(manifest_) == kExitFailed) {
      if (!has_processes_without_past_ && !has_running_processes_) return NoEvidence();
      plan_.last.reset();
      return LookLive(std::nullopt);
    }
    ASSIGN_OR_RETURN(Session past, Session::Open(request_.folder));
    ASSIGN_OR_RETURN(auto profile, report::Scan(past));
    report::Report result = SummaryOf(*profile, request_.format);
    std::optional<LiveLook> look = ChooseLiveLook(past, *profile, result.findings);
    if (has_processes_without_past_) {
      look = {"Some of the processes are in no history"};
      // Ranks are best compared over the same time, so the past is only for what lies in it.
      if (std::ranges::none_of(result.findings, IsIncident)) plan_.last.reset();
    }
    if (!look) return result;
    profile.reset();
    PrintDiagnostic(look->reason + ", so this takes a look now too.");
    return LookLive(look->duration);
  }

 private:
  absl::Status Survey() {
    v1::ListProcessesRequest request;
    *request.mutable_filter() = cluster_.filter;
    request.set_progress(true);
    // A private daemon has no history, and finds its processes when a capture begins.
    if (cluster_.private_daemon != nullptr) return absl::OkStatus();
    answers_ = SurveyHosts(cluster_.hosts, request, flags_.connection.timeout());
    std::set<int> unlisted_pids(cluster_.filter.pids().begin(), cluster_.filter.pids().end());
    std::vector<std::string> reasons;
    bool any_is_listed = false;
    for (const v1::ListProcessesResponse& answer : answers_) {
      const v1::Host& host = answer.host();
      if (host.status() == kFailed) {
        plan_.lost_hosts[host.address()] = host.reason();
        reasons.push_back(host.name() + ": " + host.reason());
      } else if (answer.has_history()) {
        ++hosts_with_history_;
      } else if (!host.processes().empty()) {
        has_processes_without_past_ = true;
      } else {
        reasons.push_back(
            absl::StrCat(host.name(), ": no process ",
                         cluster_.filter.ByteSizeLong() == 0 ? "" : "that matches ",
                         "is connected to its daemon, which keeps no history of earlier ones"));
      }
      for (const v1::Process& process : host.processes()) {
        any_is_listed = true;
        has_running_processes_ |= !process.has_exit();
        unlisted_pids.erase(process.pid());
      }
    }
    if (plan_.lost_hosts.size() == answers_.size()) return NothingToLookAt(reasons);
    // Processes with no agent are not listed, and neither are those of an XLA server.
    has_processes_without_past_ |=
        !AreAllDaemons() || !unlisted_pids.empty() || (flags_.NamesProcesses() && !any_is_listed);
    if (hosts_with_history_ == 0 && !has_processes_without_past_) return NothingToLookAt(reasons);
    return absl::OkStatus();
  }

  bool AreAllDaemons() const {
    return std::ranges::all_of(cluster_.hosts, [](auto& host) { return host.link->IsDaemon(); });
  }

  absl::Duration ChoosePastAndSaySo() const {
    const PastChoice past = ChoosePast(answers_);
    PrintDiagnostic(
        absl::StrCat("Reading the history of ", Plural(hosts_with_history_, "host"), "."));
    if (past.older_failure) {
      const int64_t minutes = absl::ToInt64Minutes(*past.older_failure);
      PrintDiagnostic(absl::StrCat("This is about what runs now. A process also failed ", minutes,
                                   " min ago: --last ", minutes + 5, "min takes that in."));
    }
    return past.last;
  }

  // Without a `duration`, it lasts until it has seen enough steps.
  absl::StatusOr<report::Report> LookLive(std::optional<absl::Duration> duration) {
    // An XLA server cannot be stopped early, and sends nothing before the end.
    if (!duration && !AreAllDaemons()) duration = kShortestLiveLook;
    plan_.duration = duration.value_or(kLongestLiveLook);
    plan_.is_history_optional = true;
    if (!duration) {
      plan_.least_duration = kShortestLiveLook;
      plan_.steps = kStepsToJudge;
    }
    return CaptureAndJudge();
  }

  absl::StatusOr<report::Report> CaptureAndJudge() {
    RETURN_IF_ERROR(Capture());
    if (ExitCodeOf(manifest_) == kExitFailed) return NoEvidence();
    ASSIGN_OR_RETURN(Session session, Session::Open(request_.folder));
    ASSIGN_OR_RETURN(const auto profile, report::Scan(session));
    return SummaryOf(*profile, request_.format);
  }

  // It takes the place of an earlier one.
  absl::Status Capture() {
    DiscardSession();
    ASSIGN_OR_RETURN(folder_, SessionFolder::Create(request_.folder));
    if (!plan_.duration) {
      PastObserver observer;
      ASSIGN_OR_RETURN(manifest_, CaptureCluster(plan_, cluster_.hosts, *folder_, observer));
      return absl::OkStatus();
    }
    ProgressView view(/*not_before_ns=*/0, request_.is_kept);
    ASSIGN_OR_RETURN(manifest_, CaptureCluster(plan_, cluster_.hosts, *folder_, view));
    return view.was_abandoned() ? absl::CancelledError("interrupted") : absl::OkStatus();
  }

  void DiscardSession() {
    if (!folder_) return;
    for (size_t i = 0; i < cluster_.hosts.size(); ++i) {
      unlink((folder_->path() / SessionFolder::StreamName(i)).c_str());
    }
    std::exchange(folder_, std::nullopt)->Discard();
  }

  absl::Status NoEvidence() {
    DiscardSession();
    return NothingToLookAt(ReasonsOf(manifest_));
  }

  const ClusterFlags& flags_;
  const Cluster& cluster_;
  const InquiryRequest& request_;
  ClusterPlan plan_;
  std::vector<v1::ListProcessesResponse> answers_;
  size_t hosts_with_history_ = 0;
  bool has_running_processes_ = false;
  bool has_processes_without_past_ = false;
  std::optional<SessionFolder> folder_;
  v1::Manifest manifest_;
};

}  // namespace

absl::StatusOr<report::Report> Inquire(const ClusterFlags& flags, const Cluster& cluster,
                                       const InquiryRequest& request) {
  return Inquiry(flags, cluster, request).Run();
}

report::Report SummaryOf(const report::Profile& profile, report::Format format) {
  const report::Request request{.format = format};
  report::Report result = report::Draft(profile, request);
  report::Finish(request, /*baseline=*/nullptr, result);
  return result;
}

}  // namespace planetrace
