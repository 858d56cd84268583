#include "client/capture/cluster_capture.h"

#include <pwd.h>

#include <algorithm>
#include <deque>
#include <set>
#include <thread>

#include "absl/strings/str_join.h"
#include "client/capture/host_capture.h"
#include "client/session/jobs.h"
#include "client/session/session.h"
#include "client/transport/parallel.h"
#include "proto/base/contract.h"
#include "proto/base/machine_name.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

using Phase = CaptureObserver::Phase;
using Stage = HostCapture::Stage;
using Action = CaptureObserver::Action;

constexpr absl::Duration kTick = absl::Milliseconds(5);
// The time between Start and the window, in which the agents switch their tracers on. The Python
// and PyTorch tracers need longer, since they must wait for the interpreter.
constexpr int64_t kAgentLeadNs = 50'000'000;
constexpr int64_t kInterpreterLeadNs = 150'000'000;
// What it costs this client to make one more host's call.
constexpr int64_t kLeadPerHostNs = 1'000'000;
constexpr int64_t kSavePeriodNs = 1'000'000'000;
constexpr int64_t kFollowStepsPeriodNs = 50'000'000;
constexpr int64_t kRecheckPeriodNs = 1'000'000'000;
// After the window's end, how long an abandoned capture still tries to tell the hosts of it.
constexpr int64_t kStopGraceNs = 500'000'000;
// How long a host that is slow to start may delay the news that recording has begun.
constexpr int64_t kSlowStartNs = 2'000'000'000;
constexpr size_t kReferenceCandidates = 2;

// Who is capturing, for the daemons' logs.
std::string OwnerName() {
  // $USER comes first, since a container's user often has no entry in the password file.
  std::string user = Environment("USER");
  if (user.empty()) {
    const passwd* entry = getpwuid(geteuid());
    user = entry != nullptr ? entry->pw_name : absl::StrCat("uid ", geteuid());
  }
  return ValidUtf8(absl::StrCat(user, "@", MachineName()));
}

v1::PrepareRequest PrepareRequestFor(const ClusterPlan& plan) {
  v1::PrepareRequest request;
  request.set_protocol_version(kProtocolVersion);
  request.set_session_id(RandomId());
  request.set_owner(OwnerName());
  *request.mutable_options() = plan.options;
  *request.mutable_filter() = plan.filter;
  request.set_duration_ns(absl::ToInt64Nanoseconds(plan.duration.value_or(absl::ZeroDuration())));
  if (plan.last) request.set_history_ns(absl::ToInt64Nanoseconds(*plan.last));
  request.set_steps(plan.steps);
  request.set_timeout_ns(absl::ToInt64Nanoseconds(plan.prepare_timeout));
  request.set_lease_ns(absl::ToInt64Nanoseconds(plan.lease));
  return request;
}

// Warns of the ranks or pids that were asked for and that no host has. It does so only if they are
// the only filter, since otherwise another filter may have excluded them.
void WarnOfMissingProcesses(const v1::ProcessFilter& filter, v1::Manifest& manifest) {
  constexpr size_t kMaxListed = 16;
  if (!filter.command_regex().empty() || filter.ranks().empty() == filter.pids().empty()) return;
  const bool by_rank = !filter.ranks().empty();
  const auto& asked = by_rank ? filter.ranks() : filter.pids();
  std::set<int32_t> absent(asked.begin(), asked.end());
  for (const v1::Host& host : manifest.hosts()) {
    for (const v1::Process& process : host.processes()) {
      absent.erase(by_rank ? process.rank() : process.pid());
    }
  }
  if (absent.empty()) return;
  const size_t listed = std::min(absent.size(), kMaxListed);
  manifest.add_warnings(absl::StrCat(
      "no host has ", by_rank ? "rank " : "pid ",
      absl::StrJoin(absent.begin(), std::next(absent.begin(), listed), ", "),
      listed < absent.size() ? absl::StrCat(" or ", absent.size() - listed, " more") : "",
      ": it has ended, runs on another host, or ",
      by_rank ? "was not started with `planetrace run`" : "is out of the daemon's reach"));
}

// Whether a missing rank makes the capture partial. It does not if the user chose the processes, by
// a filter or by recording one command. Nor does it with an XLA server, which names no ranks.
bool ExpectsAllRanks(const ClusterPlan& plan, const std::vector<LinkedHost>& hosts) {
  return plan.filter.ByteSizeLong() == 0 && (plan.outlives_client || plan.options.only_samples()) &&
         std::all_of(hosts.begin(), hosts.end(),
                     [](const LinkedHost& host) { return host.link->IsDaemon(); });
}

// The main thread's part. It polls the hosts' stages, and calls the observer at each tick.
class ClusterCapture {
 public:
  ClusterCapture(const ClusterPlan& plan, std::vector<LinkedHost> hosts, SessionFolder folder,
                 CaptureObserver& observer, TimeSource& time)
      : time_(time),
        context_{plan, PrepareRequestFor(plan), folder.path(), hosts.size(), time},
        expects_all_ranks_(ExpectsAllRanks(plan, hosts)),
        folder_(std::move(folder)),
        observer_(observer) {
    for (LinkedHost& host : hosts) hosts_.emplace_back(context_, hosts_.size(), std::move(host));
    if (plan.steps != 0) steps_.emplace(folder_.path(), plan.steps, plan.duration.has_value());
  }

  absl::StatusOr<v1::Manifest> Run() {
    absl::Status status = folder_.ReserveSpace(hosts_.size());
    if (status.ok()) status = PrepareHosts();
    if (status.ok() && Any(Stage::kPrepared)) status = OpenWindow();
    const bool has_begun =
        status.ok() && std::any_of(hosts_.begin(), hosts_.end(), [](auto& host) {
          return host.stage() == Stage::kRecording || host.Outcome().has_stream();
        });
    if (has_begun) Record();
    EndThreads();
    v1::Manifest manifest = Snapshot();
    if (has_begun) {
      WarnOfMissingProcesses(context_.plan.filter, manifest);
      RETURN_IF_ERROR(folder_.Finish(manifest));
    } else {
      manifest.clear_start_ns();
      for (size_t i = 0; i < hosts_.size(); ++i) {
        unlink((folder_.path() / SessionFolder::StreamName(i)).c_str());
      }
      folder_.Discard();
    }
    ForEachInParallel(hosts_.size(),
                      [&](size_t i) { has_begun ? hosts_[i].Release() : hosts_[i].Discard(); });
    RETURN_IF_ERROR(status);
    if (has_begun && steps_ && LeastNs() == 0) RETURN_IF_ERROR(KeepOnlySteps(manifest));
    return manifest;
  }

 private:
  // Returns when every host is prepared or has failed.
  absl::Status PrepareHosts() {
    const ClusterPlan& plan = context_.plan;
    // Preparing attaches tracers to the jobs and starts the lease, so for a window that is far
    // ahead it is put off for as long as it safely can be.
    const int64_t prepare_ns =
        plan.not_before_ns - absl::ToInt64Nanoseconds(plan.prepare_timeout + 2 * kPrepareAllowance);
    RETURN_IF_ERROR(Await(Phase::kWaiting, [&] { return time_.NowNs() >= prepare_ns; }));
    for (HostCapture& host : hosts_) threads_.push_back(time_.StartThread([&host] { host.Run(); }));
    return Await(Phase::kPreparing, [&] { return !Any(Stage::kPreparing); });
  }

  // Returns when the window is open on the hosts.
  absl::Status OpenWindow() {
    const ClusterPlan& plan = context_.plan;
    if (plan.options.only_samples()) return JoinOpenWindows();
    RETURN_IF_ERROR(ChooseReference());
    const bool has_interpreter = plan.options.python() || plan.options.torch();
    const int64_t lead_ns = LinkLeadNs() + (has_interpreter ? kInterpreterLeadNs : kAgentLeadNs);
    // The wait ends two leads ahead, since it overshoots by up to a tick and one lead must remain.
    RETURN_IF_ERROR(
        Await(Phase::kWaiting, [&] { return time_.NowNs() + 2 * lead_ns >= plan.not_before_ns; }));
    window_.start_ns = std::max(plan.not_before_ns, time_.NowNs() + lead_ns);
    if (plan.duration) window_.stop_ns = window_.start_ns + context_.prepare.duration_ns();
    // A host's clock is known only to within a round trip, so its window may open that much later.
    const int64_t open_ns = window_.start_ns + SlowestTripNs();
    if (plan.last) ExtendWindowIntoPast();
    context_.schedule.Update([&](Schedule::State& state) {
      state.window = window_;
      state.history_until_ns = history_until_ns_;
    });
    RETURN_IF_ERROR(Await(Phase::kPreparing, [&] {
      return time_.NowNs() >= open_ns && (Any(Stage::kRecording) || !Any(Stage::kPrepared));
    }));
    // Some hosts are recording now, so a request to stop no longer cancels: their data is kept.
    while (Any(Stage::kPrepared) && time_.NowNs() < open_ns + kSlowStartNs &&
           Tick(Phase::kPreparing) == Action::kContinue) {
    }
    return absl::OkStatus();
  }

  // A daemon takes a look at stacks as soon as it is prepared, so the hosts need neither a common
  // start nor a precise clock.
  absl::Status JoinOpenWindows() {
    window_.start_ns = time_.NowNs();
    if (context_.plan.duration) window_.stop_ns = window_.start_ns + context_.prepare.duration_ns();
    context_.schedule.Update([&](Schedule::State& state) { state.window = window_; });
    return Await(Phase::kPreparing, [&] { return !Any(Stage::kPrepared); });
  }

  // As far as was asked, but no further than any host's history reaches.
  void ExtendWindowIntoPast() {
    history_until_ns_ = window_.start_ns;
    if (!context_.plan.duration) window_.stop_ns = window_.start_ns;
    int64_t reach_ns = history_until_ns_;
    for (const HostCapture& host : hosts_) {
      if (host.stage() == Stage::kPrepared && host.history_since_ns() != 0) {
        reach_ns = std::min(reach_ns, host.history_since_ns());
      }
    }
    window_.start_ns = std::max(reach_ns, history_until_ns_ - context_.prepare.history_ns());
  }

  // The candidates are the hosts with --peer-listen, the nearest to the client first. One becomes
  // the reference if any other host reaches it. With no reference, the client's clock is the common
  // one.
  absl::Status ChooseReference() {
    std::vector<size_t> prepared;
    for (size_t i = 0; i < hosts_.size(); ++i) {
      if (hosts_[i].stage() == Stage::kPrepared) prepared.push_back(i);
    }
    if (prepared.size() == 1) {
      context_.clock.SetReference(prepared[0], time_.NowNs());
      return absl::OkStatus();
    }
    std::vector<std::pair<int64_t, size_t>> candidates;
    for (const size_t i : prepared) {
      if (hosts_[i].peer().addresses().empty()) continue;
      candidates.emplace_back(context_.clock.RoundTripNs(i), i);
    }
    std::sort(candidates.begin(), candidates.end());
    candidates.resize(std::min(candidates.size(), kReferenceCandidates));
    int round = 0;
    for (const auto& candidate : candidates) {
      context_.schedule.Update([&](Schedule::State& state) {
        state.peer_round = ++round;
        state.reference = candidate.second;
        state.peer = hosts_[candidate.second].peer();
      });
      RETURN_IF_ERROR(Await(Phase::kPreparing, [&] {
        return std::all_of(prepared.begin(), prepared.end(),
                           [&](size_t i) { return hosts_[i].peer_round() == round; });
      }));
      if (std::any_of(prepared.begin(), prepared.end(),
                      [&](size_t i) { return context_.clock.HasPeerTrips(i); })) {
        context_.clock.SetReference(candidate.second, time_.NowNs());
        break;
      }
    }
    return absl::OkStatus();
  }

  // Returns when every host is done, or the observer abandons the download.
  void Record() {
    // The manifest is saved before the user is told that recording has begun, so that a client that
    // is killed from then on leaves enough for `fetch`.
    folder_.Save(Snapshot()).IgnoreError();
    int64_t save_ns = time_.NowNs() + kSavePeriodNs / 4;
    Action action = Tick(Phase::kRecording);
    while (Any(Stage::kPrepared) || Any(Stage::kRecording)) {
      const int64_t now_ns = time_.NowNs();
      if (action != Action::kContinue) CloseWindowAt(now_ns + LinkLeadNs());
      // Even then the hosts get time to hear that the window has closed, or they would record on.
      if (action == Action::kAbandon && now_ns >= window_.stop_ns + kStopGraceNs) return;
      if (now_ns >= save_ns) {
        // Only the last save must succeed, and that one has disk space held back for it.
        folder_.Save(Snapshot()).IgnoreError();
        // With thousands of hosts a save is slow. Saving takes a twentieth of the time at most.
        save_ns = time_.NowNs() + std::max(kSavePeriodNs, 20 * (time_.NowNs() - now_ns));
      }
      const bool is_closed = window_.stop_ns != 0 && now_ns >= window_.stop_ns;
      if (steps_ && !is_closed) FollowSteps(now_ns);
      action = Tick(is_closed ? Phase::kDownloading : Phase::kRecording);
    }
    CloseWindowAt(time_.NowNs());  // In case every host has ended by itself.
  }

  void FollowSteps(int64_t now_ns) {
    if (now_ns < next_follow_ns_) return;
    const int64_t open_ns = now_ns - std::max(window_.start_ns, history_until_ns_);
    const bool has_enough =
        LeastNs() == 0
            ? steps_->Follow(Snapshot(), StepStatuses(), now_ns)
            : steps_->HasSeenEnough(Snapshot(), StepStatuses(), now_ns) && open_ns >= LeastNs();
    const int64_t after_ns = time_.NowNs();
    if (has_enough) CloseWindowAt(after_ns + LinkLeadNs());
    // It leaves at least half of the time to the rest of this thread's work.
    next_follow_ns_ = after_ns + std::max(kFollowStepsPeriodNs, after_ns - now_ns);
  }

  int64_t LeastNs() const {
    return absl::ToInt64Nanoseconds(context_.plan.least_duration.value_or(absl::ZeroDuration()));
  }

  // The whole session is saved by now, and each stream is replaced only once all are trimmed.
  absl::Status KeepOnlySteps(v1::Manifest& manifest) {
    const StepChoice choice = steps_->Finish(StepStatuses(), manifest);
    if (const absl::Status trimmed = TrimToSteps(choice, folder_.path(), manifest); !trimmed.ok()) {
      manifest.add_warnings(ValidUtf8(
          "the session holds more than the steps that were asked for: " + MessageOf(trimmed)));
    }
    return folder_.Save(manifest);
  }

  // One for each host of the manifest.
  std::vector<HostStepStatus> StepStatuses() const {
    std::vector<HostStepStatus> statuses;
    for (const HostCapture& host : hosts_) {
      if (!host.is_duplicate()) statuses.push_back(host.StepStatus());
    }
    return statuses;
  }

  // The end only ever moves to an earlier time.
  void CloseWindowAt(int64_t stop_ns) {
    if (window_.stop_ns != 0 && window_.stop_ns <= stop_ns) return;
    window_.stop_ns = stop_ns;
    context_.schedule.Update([&](Schedule::State& state) { state.window = window_; });
  }

  void EndThreads() {
    context_.schedule.Update([](Schedule::State& state) { state.is_abandoned = true; });
    for (size_t i = 0; i < threads_.size(); ++i) {
      // The cancelling is repeated, since a thread may have been just about to begin a call.
      for (; hosts_[i].stage() != Stage::kDone; time_.SleepFor(kTick)) {
        for (HostCapture& host : hosts_) host.CancelCalls();
      }
      time_.Join(threads_[i]);
    }
  }

  // For the time before the window opens, when a request to stop cancels the whole capture.
  absl::Status Await(Phase phase, absl::FunctionRef<bool()> is_reached) {
    while (!is_reached()) {
      if (Tick(phase) == Action::kContinue) continue;
      return absl::CancelledError("stopped before the window opened, so nothing was captured");
    }
    return absl::OkStatus();
  }

  Action Tick(Phase phase) {
    const Action action =
        observer_.OnTick({phase, window_, [this] { return Progress(); }, history_until_ns_,
                          context_.plan.steps, steps_ ? steps_->steps_so_far() : 0, LeastNs()});
    time_.SleepFor(kTick);
    if (time_.NowNs() >= next_recheck_ns_) {
      context_.schedule.RecheckDeadlines();
      next_recheck_ns_ = time_.NowNs() + kRecheckPeriodNs;
    }
    return action;
  }

  bool Any(Stage stage) const {
    return std::any_of(hosts_.begin(), hosts_.end(),
                       [stage](const HostCapture& host) { return host.stage() == stage; });
  }

  int64_t SlowestTripNs() const {
    int64_t slowest_ns = 0;
    for (size_t i = 0; i < hosts_.size(); ++i) {
      slowest_ns = std::max(slowest_ns, context_.clock.RoundTripNs(i));
    }
    return slowest_ns;
  }

  // How long it takes to tell every host something.
  int64_t LinkLeadNs() const {
    return 2 * SlowestTripNs() + kLeadPerHostNs * static_cast<int64_t>(hosts_.size() + 4);
  }

  std::vector<HostProgress> Progress() const {
    std::vector<HostProgress> progress;
    for (const HostCapture& host : hosts_) {
      if (!host.is_duplicate()) progress.push_back(host.Progress());
    }
    return progress;
  }

  // The manifest as it would be if nothing more arrived.
  v1::Manifest Snapshot() const {
    v1::Manifest manifest;
    manifest.set_start_ns(window_.start_ns);
    manifest.set_stop_ns(window_.stop_ns != 0 ? window_.stop_ns : time_.NowNs());
    manifest.set_history_until_ns(history_until_ns_);
    for (const HostCapture& host : hosts_) {
      if (host.is_duplicate()) continue;
      v1::Host& outcome = *manifest.add_hosts() = host.Outcome();
      if (!context_.plan.options.arguments()) LeaveOutUnaskedArguments(outcome);
    }
    MakeHostNamesUnique(manifest);
    ReconcileJobNames(manifest);
    if (expects_all_ranks_) AddMissingRankWarnings(manifest);
    return manifest;
  }

  TimeSource& time_;
  CaptureContext context_;
  const bool expects_all_ranks_;
  SessionFolder folder_;
  CaptureObserver& observer_;
  std::deque<HostCapture> hosts_;
  std::vector<std::thread> threads_;
  CommonWindow window_;
  int64_t history_until_ns_ = 0;
  int64_t next_recheck_ns_ = 0;
  std::optional<StepFollower> steps_;  // For a capture of steps.
  int64_t next_follow_ns_ = 0;
};

}  // namespace

absl::StatusOr<v1::Manifest> CaptureCluster(const ClusterPlan& plan, std::vector<LinkedHost> hosts,
                                            SessionFolder folder, CaptureObserver& observer,
                                            TimeSource& time) {
  ASSIGN_OR_RETURN(const UniqueFd lock, LockSession(folder.path()));
  return ClusterCapture(plan, std::move(hosts), std::move(folder), observer, time).Run();
}

}  // namespace planetrace
