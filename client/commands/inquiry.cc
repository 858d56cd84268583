#include "client/commands/inquiry.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/capture/cluster_capture.h"
#include "client/commands/deferred_stop.h"
#include "client/commands/look_choice.h"
#include "client/commands/progress_view.h"
#include "client/commands/terminal.h"
#include "client/session/fold_lines.h"
#include "client/session/session.h"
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
constexpr char kCuptiStays[] =
    "CUPTI stays in the job, and adds a few microseconds to each launch. If launches limit it, "
    "`planetrace capture --cupti-teardown` removes CUPTI, at some risk of a crash.";
constexpr char kNoHostAnswers[] =
    "there is nothing to look at, since no host answers. `planetrace doctor` with the same hosts "
    "checks each";

absl::Status NothingToLookAt(const std::vector<std::string>& unfolded,
                             const char* message = kNothingToLookAt) {
  const std::vector<std::string> reasons = FoldLines(unfolded);
  for (size_t i = 0; i < std::min(reasons.size(), kMaxReasonsPrinted); ++i) {
    PrintDiagnostic(reasons[i]);
  }
  if (reasons.size() > kMaxReasonsPrinted) {
    PrintDiagnostic(absl::StrCat("and ", reasons.size() - kMaxReasonsPrinted, " more"));
  }
  return absl::NotFoundError(message);
}

std::vector<std::string> ReasonsOf(const v1::Manifest& manifest) {
  std::vector<std::string> reasons;
  for (const v1::Host& host : manifest.hosts()) {
    if (!host.reason().empty()) reasons.push_back(host.name() + ": " + host.reason());
    for (const std::string& note : host.notes()) reasons.push_back(host.name() + ": " + note);
    for (const v1::Process& process : host.processes()) {
      if (process.reason().empty()) continue;
      reasons.push_back(absl::StrCat(host.name(), " pid ", process.pid(), ": ", process.reason()));
    }
  }
  reasons.insert(reasons.end(), manifest.warnings().begin(), manifest.warnings().end());
  return reasons;
}

// Each look is captured into a folder of its own, inside the one that was asked for. So a look
// that fails or is interrupted harms no earlier one, and leaves nothing behind.
struct Look {
  std::unique_ptr<DeferredStop> deferred_stop;  // Set while the daemons hold the captures.
  TemporaryFolder folder;
  std::unique_ptr<Evidence> evidence;
  bool was_abandoned = false;

  const v1::Manifest& manifest() const { return evidence->manifest(); }
};

class Inquiry {
 public:
  Inquiry(const ClusterFlags& flags, const Cluster& cluster, const InquiryRequest& request)
      : flags_(flags),
        cluster_(cluster),
        request_(request),
        plan_(PlanFor(cluster, flags.connection)) {}

  absl::StatusOr<report::Report> Run() {
    RETURN_IF_ERROR(pending_.CreateFolders(request_.folder));
    plan_.awaits_silent_hosts = false;
    plan_.kept_folder = request_.is_kept ? request_.folder : "";
    if (request_.last || request_.duration) {
      plan_.last = request_.last;
      plan_.duration = request_.duration;
      if (request_.detail.WantsSummaries(cluster_)) AskHosts();
      return CaptureAndJudge();
    }
    RETURN_IF_ERROR(Survey());
    if (hosts_with_history_ == 0) return LookLive(std::nullopt);

    plan_.last = ChoosePastAndSaySo();
    if (const std::optional<LiveLook> look = Scout()) {
      PrintDiagnostic(look->reason + ", so this takes a look now too.");
      return LookLive(look->duration);
    }
    const absl::Time began = absl::Now();
    ASSIGN_OR_RETURN(const Look past, Capture(cluster_.hosts));
    if (ExitCodeOf(past.manifest()) == kExitFailed) {
      if (!HasProcessesWithoutPast() && !may_match_others_ && !has_running_processes_) {
        return NothingToLookAt(ReasonsOf(past.manifest()));
      }
      plan_.last.reset();
      return LookLive(std::nullopt);
    }
    std::optional<LiveLook> next;
    ASSIGN_OR_RETURN(Judged judged, JudgePast(past, next));
    std::vector<std::string> missing;
    if (next) {
      judged = {};  // A profile of many ranks is large, and this one is seldom needed again.
      PrintDiagnostic(next->reason + ", so this takes a look now too.");
      // What the first look has found must not fall out of the second.
      *plan_.last += absl::Now() - began;
      if (!next->needs_past) plan_.last.reset();
      has_answer_ = true;
      absl::StatusOr<report::Report> later = LookLive(next->duration);
      if (later.ok()) return later;
      missing = {absl::StrCat("the look from now on: ", later.status().message())};
      ASSIGN_OR_RETURN(judged, Judge(past));
    }
    ASSIGN_OR_RETURN(judged, past.evidence->AddDetail(std::move(judged), request_.format));
    std::ranges::move(missing, std::back_inserter(judged.report.missing));
    RETURN_IF_ERROR(Keep(past));
    return std::move(judged.report);
  }

 private:
  // The look that a few hosts' histories call for, if it takes in the past of all anyway.
  std::optional<LiveLook> Scout() {
    const Scouts scouts = ChooseScouts(answers_);
    if (scouts.addresses.empty() || HasProcessesWithoutPast()) return std::nullopt;
    std::vector<LinkedHost> hosts = cluster_.hosts;
    std::erase_if(hosts,
                  [&](auto& host) { return !scouts.addresses.contains(host.target.address); });
    const absl::StatusOr<Look> past = Capture(hosts);
    if (!past.ok() || ExitCodeOf(past->manifest()) == kExitFailed) return std::nullopt;
    const absl::StatusOr<Judged> judged = Judge(*past);
    if (!judged.ok()) return std::nullopt;
    std::optional<LiveLook> look = ChooseLiveLook(*judged->profile, judged->report.findings);
    if (!look || !look->duration || !look->needs_past) return std::nullopt;
    look->duration = std::max(*look->duration, scouts.gpu_look);
    return look;
  }

  // Sets `next` if the past is not enough.
  absl::StatusOr<Judged> JudgePast(const Look& past, std::optional<LiveLook>& next) {
    ASSIGN_OR_RETURN(Judged judged, Judge(past));
    const std::vector<report::Finding>& findings = judged.report.findings;
    next = ChooseLiveLook(*judged.profile, findings);
    // A process that ended well is not listed, but the history has it.
    for (const report::ProcessProfile& process : judged.profile->processes) {
      if (process.seen.end_ps > 0 || process.ending) unlisted_pids_.erase(process.pid);
    }
    if (HasProcessesWithoutPast()) {
      // Ranks are best compared over the same time, so the past is only for what lies in it.
      next = {.reason = "Some of the processes are in no history",
              .needs_past = !has_running_processes_ || std::ranges::any_of(findings, IsIncident)};
    } else if (may_match_others_ && !next) {
      next = {"A process with no agent may match as well", kShortestLiveLook};
    }
    return judged;
  }

  bool HasProcessesWithoutPast() const { return has_host_without_past_ || !unlisted_pids_.empty(); }

  void AskHosts() {
    v1::ListProcessesRequest request;
    *request.mutable_filter() = cluster_.filter;
    request.set_progress(true);
    answers_ =
        SurveyHosts(cluster_.hosts, request, flags_.connection.timeout(), &plan_.silent_hosts);
    for (const v1::ListProcessesResponse& answer : answers_) {
      const v1::Host& host = answer.host();
      if (host.status() == kFailed) plan_.lost_hosts[host.address()] = host.reason();
    }
    plan_.summary_kept = request_.detail.SummaryKept(cluster_, answers_);
  }

  absl::Status Survey() {
    // A private daemon has no history, and finds its processes when a capture begins.
    if (cluster_.private_daemon != nullptr) return absl::OkStatus();
    AskHosts();
    unlisted_pids_.insert(cluster_.filter.pids().begin(), cluster_.filter.pids().end());
    std::vector<std::string> reasons;
    bool any_is_listed = false;
    for (const v1::ListProcessesResponse& answer : answers_) {
      const v1::Host& host = answer.host();
      if (host.status() == kFailed) {
        reasons.push_back(host.name() + ": " + host.reason());
      } else if (answer.has_history()) {
        ++hosts_with_history_;
      } else if (!host.processes().empty()) {
        has_host_without_past_ = true;
      } else {
        reasons.push_back(
            absl::StrCat(host.name(), ": no process ",
                         cluster_.filter.ByteSizeLong() == 0 ? "" : "that matches ",
                         "is connected to its daemon, which keeps no history of earlier ones"));
      }
      // They may say why an agent stays away.
      for (const std::string& note : host.notes()) reasons.push_back(host.name() + ": " + note);
      for (const v1::Process& process : host.processes()) {
        any_is_listed = true;
        has_running_processes_ |= !process.has_exit();
        unlisted_pids_.erase(process.pid());
      }
    }
    if (plan_.lost_hosts.size() == answers_.size()) {
      // With no host named, the daemon that does not answer is most likely one never started.
      return NothingToLookAt(reasons, flags_.NamesHosts() ? kNoHostAnswers : kNothingToLookAt);
    }
    // Processes with no agent are not listed, and neither are those of an XLA server.
    has_host_without_past_ |= !AreAllDaemons();
    may_match_others_ = flags_.NamesProcesses() && cluster_.filter.pids().empty() && !any_is_listed;
    if (hosts_with_history_ == 0 && !HasProcessesWithoutPast() && !may_match_others_) {
      return NothingToLookAt(reasons);
    }
    return absl::OkStatus();
  }

  // Whether a look that is abandoned is worth finishing with `fetch`. Summaries alone are not.
  bool CanBeFetched() const { return request_.is_kept && !has_answer_ && plan_.summary_kept == 0; }

  bool AreAllDaemons() const {
    return std::ranges::all_of(cluster_.hosts, [](auto& host) { return host.link->IsDaemon(); });
  }

  absl::Duration ChoosePastAndSaySo() const {
    const PastChoice past = ChoosePast(answers_, plan_.summary_kept);
    PrintDiagnostic(absl::StrCat(plan_.summary_kept == 0 ? "Reading the history of "
                                                         : "Reading summaries of the history of ",
                                 Plural(hosts_with_history_, "host"), "."));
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
    plan_.prepare_timeout = std::max(plan_.prepare_timeout, TimeToAttach(answers_));
    plan_.is_history_optional = true;
    if (!duration) {
      plan_.least_duration = kShortestLiveLook;
      plan_.steps = kStepsToJudge;
    }
    return CaptureAndJudge();
  }

  absl::StatusOr<report::Report> CaptureAndJudge() {
    ASSIGN_OR_RETURN(const Look look, Capture(cluster_.hosts));
    if (look.was_abandoned) {
      if (CanBeFetched()) RETURN_IF_ERROR(Keep(look));
      return absl::CancelledError("interrupted");
    }
    if (ExitCodeOf(look.manifest()) == kExitFailed) {
      const std::vector<std::string> reasons = ReasonsOf(look.manifest());
      if (!has_answer_) return NothingToLookAt(reasons);
      return absl::UnavailableError(reasons.empty() ? "no host gave anything" : reasons[0]);
    }
    ASSIGN_OR_RETURN(Judged judged, Judge(look));
    ASSIGN_OR_RETURN(judged, look.evidence->AddDetail(std::move(judged), request_.format));
    report::Report& result = judged.report;
    const auto has_kernels = [](const auto& process) { return !process.gpus.empty(); };
    if (AreAllDaemons() && std::ranges::any_of(judged.profile->processes, has_kernels)) {
      PrintDiagnostic(kCuptiStays);
    }
    // A history that was left out has been searched for hangs already.
    if (plan_.duration && result.findings.empty() &&
        (plan_.last || !has_answer_ || HasProcessesWithoutPast())) {
      if (const std::string doubt = DoubtAboutHang(*judged.profile); !doubt.empty()) {
        result.notes_on_findings.insert(result.notes_on_findings.begin(), doubt);
        if (request_.format != report::Format::kText) PrintDiagnostic(doubt);
      }
    }
    RETURN_IF_ERROR(Keep(look));
    return std::move(result);
  }

  absl::StatusOr<Look> Capture(const std::vector<LinkedHost>& hosts) {
    ASSIGN_OR_RETURN(TemporaryFolder place, TemporaryFolder::Create(request_.folder));
    ASSIGN_OR_RETURN(SessionFolder folder, SessionFolder::Create(place.path()));
    Look look{std::make_unique<DeferredStop>(), std::move(place)};
    const auto capture = [&](CaptureObserver& observer) -> absl::Status {
      ASSIGN_OR_RETURN(v1::Manifest manifest, CaptureCluster(plan_, hosts, folder, observer));
      look.evidence =
          std::make_unique<Evidence>(folder.path(), std::move(manifest), cluster_, plan_.timeout);
      return absl::OkStatus();
    };
    if (!plan_.duration) {
      BriefProgress observer("Reading the history");
      RETURN_IF_ERROR(capture(observer));
    } else {
      ProgressView view(/*not_before_ns=*/0, CanBeFetched());
      RETURN_IF_ERROR(capture(view));
      look.was_abandoned = view.was_abandoned();
    }
    RETURN_IF_ERROR(DeferredStop::Check());
    if (plan_.summary_kept == 0) look.deferred_stop.reset();  // Events are released as they arrive.
    return look;
  }

  absl::StatusOr<Judged> Judge(const Look& look) const {
    return look.evidence->Judge(FolderName(request_.folder), request_.format);
  }

  // Moves its files to where they were asked for. The manifest is last, as it makes them a session.
  absl::Status Keep(const Look& look) {
    if (!request_.is_kept) return absl::OkStatus();
    return pending_.KeepAfter([&]() -> absl::Status {
      // Another command may have taken the folder meanwhile.
      RETURN_IF_ERROR(SessionFolder::CheckFree(request_.folder / kManifestName));
      for (size_t i = 0; i <= cluster_.hosts.size(); ++i) {
        const std::string name =
            i < cluster_.hosts.size() ? SessionFolder::StreamName(i) : kManifestName;
        const std::filesystem::path path = request_.folder / name;
        if (rename((look.folder.path() / name).c_str(), path.c_str()) != 0 && errno != ENOENT) {
          return ErrnoError("cannot write " + path.string());
        }
      }
      look.evidence->NoteKeptIn(request_.folder);
      return absl::OkStatus();
    });
  }

  const ClusterFlags& flags_;
  const Cluster& cluster_;
  const InquiryRequest& request_;
  ClusterPlan plan_;
  std::vector<v1::ListProcessesResponse> answers_;
  size_t hosts_with_history_ = 0;
  bool has_running_processes_ = false;
  bool has_host_without_past_ = false;
  std::set<int> unlisted_pids_;
  bool may_match_others_ = false;  // The filter may mean a process that no daemon lists.
  bool has_answer_ = false;        // From the past, to fall back on.
  PendingFiles pending_;
};

}  // namespace

absl::StatusOr<report::Report> Inquire(const ClusterFlags& flags, const Cluster& cluster,
                                       const InquiryRequest& request) {
  return Inquiry(flags, cluster, request).Run();
}

}  // namespace planetrace
