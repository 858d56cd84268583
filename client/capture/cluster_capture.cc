#include "client/capture/cluster_capture.h"

#include <algorithm>
#include <deque>

#include "client/async/worker_pool.h"
#include "client/capture/host_capture.h"
#include "client/session/jobs.h"
#include "client/session/session.h"
#include "proto/base/process_choice.h"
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
// What it may cost to make one more host's call.
constexpr int64_t kLeadPerHostNs = 1'000'000;
// When no host has come further for this long, those that are awaited are asked if they are there.
constexpr int64_t kLullNs = 250'000'000;
constexpr int64_t kSavePeriodNs = 1'000'000'000;
constexpr int64_t kFollowStepsPeriodNs = 50'000'000;
// After the window's end, how long an abandoned capture still tries to tell the hosts of it.
constexpr int64_t kStopGraceNs = 500'000'000;
// How long a host that is slow to start may delay the news that recording has begun.
constexpr int64_t kSlowStartNs = 2'000'000'000;
constexpr size_t kReferenceCandidates = 2;

// Whether a missing rank makes the capture partial. It does not if the user chose the processes, by
// a filter or by recording one command. Nor does it with an XLA server, which names no ranks.
bool ExpectsAllRanks(const ClusterPlan& plan, const std::vector<LinkedHost>& hosts) {
  return TakesWholeJobs(plan.filter) && (plan.outlives_client || plan.options.only_samples()) &&
         std::all_of(hosts.begin(), hosts.end(),
                     [](const LinkedHost& host) { return host.link->IsDaemon(); });
}

// Decides what concerns all hosts. At each tick it calls the observer and lets the loop run.
class ClusterCapture {
 public:
  ClusterCapture(const ClusterPlan& plan, std::vector<LinkedHost> hosts, SessionFolder folder,
                 CaptureObserver& observer, EventLoop& loop)
      : loop_(loop),
        context_{plan, PrepareRequestFor(plan), folder.path(), hosts.size(), loop},
        expects_all_ranks_(ExpectsAllRanks(plan, hosts)),
        folder_(std::move(folder)),
        observer_(observer) {
    for (LinkedHost& host : hosts) hosts_.emplace_back(context_, hosts_.size(), std::move(host));
    if (plan.steps != 0) steps_.emplace(folder_.path(), plan.steps, plan.duration.has_value());
  }

  absl::StatusOr<v1::Manifest> Run() {
    absl::Status status;
    if (!context_.plan.IsScratch()) status = folder_.ReserveSpace(hosts_.size());
    if (status.ok()) status = context_.plan.options.only_samples() ? BeginLooks() : OpenWindow();
    const bool has_begun = status.ok() && HasAnyStarted();
    if (has_begun) Record();
    EndTasks();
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
    for (HostCapture& host : hosts_) tasks_.Start(has_begun ? host.Release() : host.Discard());
    tasks_.RunAll();
    RETURN_IF_ERROR(status);
    if (has_begun && steps_ && LeastNs() == 0) RETURN_IF_ERROR(KeepOnlySteps(manifest));
    return manifest;
  }

 private:
  // Returns when every host is prepared, has failed or is silent.
  absl::Status PrepareHosts() {
    const ClusterPlan& plan = context_.plan;
    // Preparing attaches tracers to the jobs and starts the lease, so for a window that is far
    // ahead it is put off for as long as it safely can be.
    const int64_t prepare_ns =
        plan.not_before_ns - absl::ToInt64Nanoseconds(plan.prepare_timeout + 2 * kPrepareAllowance);
    RETURN_IF_ERROR(Await(Phase::kWaiting, [&] { return loop_.NowNs() >= prepare_ns; }));
    began_ns_ = loop_.NowNs();
    for (HostCapture& host : hosts_) tasks_.Start(host.Run());
    return AwaitHosts([](const HostCapture& host) { return host.stage() == Stage::kPreparing; });
  }

  // Waits for each host that `is_awaited` for as long as it shows that it is there, as one does
  // that attaches a slow tracer. A silent one is left to catch up, unless there is no other to go
  // on with.
  absl::Status AwaitHosts(absl::FunctionRef<bool(const HostCapture&)> is_awaited) {
    const int64_t began_ns = loop_.NowNs();
    int64_t changed_ns = began_ns;
    ptrdiff_t awaited = 0;
    return Await(Phase::kPreparing, [&] {
      const ptrdiff_t before =
          std::exchange(awaited, std::count_if(hosts_.begin(), hosts_.end(), is_awaited));
      if (awaited != before) changed_ns = loop_.NowNs();
      if (awaited == 0) return true;
      if (loop_.NowNs() - changed_ns < kLullNs || !Any(Stage::kPrepared)) return false;
      // If the others were slow to answer, the network or this machine is, and these get longer
      // too.
      const absl::Duration patience = std::max({absl::Seconds(1), context_.plan.prepare_timeout / 5,
                                                absl::Nanoseconds(changed_ns - began_ns) / 2});
      bool are_all_silent = true;
      for (HostCapture& host : hosts_) {
        if (!is_awaited(host)) continue;
        host.PingIfDue(patience, tasks_);
        are_all_silent = are_all_silent && host.is_silent();
      }
      return are_all_silent;
    });
  }

  // Returns when the window is open on the hosts, or all have failed.
  absl::Status OpenWindow() {
    const ClusterPlan& plan = context_.plan;
    RETURN_IF_ERROR(PrepareHosts());
    if (!Any(Stage::kPrepared)) return absl::OkStatus();
    MeasureLinkLead();
    RETURN_IF_ERROR(ChooseReference());
    const bool has_interpreter = plan.options.python() || plan.options.torch();
    // A host that hears late of a window in the past has missed nothing.
    const bool is_all_past = plan.last && !plan.duration;
    const int64_t lead_ns =
        (is_all_past ? 0 : link_lead_ns_) + (has_interpreter ? kInterpreterLeadNs : kAgentLeadNs);
    // The wait ends two leads ahead, since it overshoots by up to a tick and one lead must remain.
    RETURN_IF_ERROR(
        Await(Phase::kWaiting, [&] { return loop_.NowNs() + 2 * lead_ns >= plan.not_before_ns; }));
    const int64_t start_ns = std::max(plan.not_before_ns, loop_.NowNs() + lead_ns);
    context_.schedule.Update([&](Schedule::State& state) {
      state.window.start_ns = start_ns;
      if (plan.duration || plan.last)
        state.window.stop_ns = start_ns + context_.prepare.duration_ns();
      if (plan.last) state.history_until_ns = start_ns;
    });
    // A host's clock is known only to within a round trip, so its window may open that much later.
    const int64_t open_ns = start_ns + (is_all_past ? 0 : SlowestTripNs());
    RETURN_IF_ERROR(Await(Phase::kPreparing, [&] {
      return loop_.NowNs() >= open_ns && (HasAnyStarted() || AreAllDone());
    }));
    // Some hosts are recording now, so a request to stop no longer cancels: their data is kept.
    while (Any(Stage::kPrepared) && loop_.NowNs() < open_ns + kSlowStartNs &&
           Tick(Phase::kPreparing) == Action::kContinue) {
    }
    return absl::OkStatus();
  }

  // A daemon takes a look at stacks as soon as it is prepared, so no host waits for another.
  absl::Status BeginLooks() {
    context_.schedule.Update(
        [&](Schedule::State& state) { state.window.start_ns = loop_.NowNs(); });
    for (HostCapture& host : hosts_) tasks_.Start(host.Run());
    return Await(Phase::kPreparing, [&] { return HasAnyStarted() || AreAllDone(); });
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
      Nominate(prepared[0]);  // For those that come late.
      context_.clock.SetReference(prepared[0], loop_.NowNs());
      return absl::OkStatus();
    }
    std::vector<std::pair<int64_t, size_t>> candidates;
    for (const size_t i : prepared) {
      if (hosts_[i].peer().addresses().empty()) continue;
      candidates.emplace_back(context_.clock.RoundTripNs(i), i);
    }
    std::sort(candidates.begin(), candidates.end());
    candidates.resize(std::min(candidates.size(), kReferenceCandidates));
    for (const auto& candidate : candidates) {
      Nominate(candidate.second);
      RETURN_IF_ERROR(AwaitHosts([&](const HostCapture& host) {
        return host.stage() == Stage::kPrepared && host.peer_round() != state().peer_round;
      }));
      if (std::any_of(prepared.begin(), prepared.end(),
                      [&](size_t i) { return context_.clock.HasPeerTrips(i); })) {
        context_.clock.SetReference(candidate.second, loop_.NowNs());
        return absl::OkStatus();
      }
    }
    context_.schedule.Update([](Schedule::State& state) { state.reference.reset(); });
    return absl::OkStatus();
  }

  void Nominate(size_t reference) {
    context_.schedule.Update([&](Schedule::State& state) {
      ++state.peer_round;
      state.reference = reference;
      state.peer = hosts_[reference].peer();
    });
  }

  // Returns when every host is done, or the observer abandons the download.
  void Record() {
    // The manifest is saved before the user is told that recording has begun, so that a client that
    // is killed from then on leaves enough for `fetch`.
    SaveForFetch();
    int64_t save_ns = loop_.NowNs() + kSavePeriodNs / 4;
    Action action = Tick(Phase::kRecording);
    while (MayMoreArrive()) {
      const int64_t now_ns = loop_.NowNs();
      if (action != Action::kContinue) CloseWindowAt(now_ns + link_lead_ns_);
      // Even then the hosts get time to hear that the window has closed, or they would record on.
      if (action == Action::kAbandon && now_ns >= state().window.stop_ns + kStopGraceNs) return;
      if (now_ns >= save_ns) {
        SaveForFetch();
        // With thousands of hosts a save is slow. Saving takes a twentieth of the time at most.
        save_ns = loop_.NowNs() + std::max(kSavePeriodNs, 20 * (loop_.NowNs() - now_ns));
      }
      const bool is_closed = state().IsWindowOver(now_ns);
      if (steps_ && !is_closed) FollowSteps(now_ns);
      action = Tick(is_closed ? Phase::kDownloading : Phase::kRecording);
    }
    CloseWindowAt(loop_.NowNs());  // In case every host has ended by itself.
  }

  bool MayMoreArrive() const {
    if (Any(Stage::kPrepared) || Any(Stage::kRecording)) return true;
    // A host that is not even prepared when the window has closed has nothing to give but its past.
    return Any(Stage::kPreparing) && (context_.plan.last || context_.plan.options.only_samples() ||
                                      !state().IsWindowOver(loop_.NowNs()));
  }

  // Only the last save must succeed, and that one has disk space held back for it.
  void SaveForFetch() {
    if (context_.plan.IsScratch()) return;
    v1::Manifest manifest = Snapshot();
    BesideLoop([&] { folder_.Save(std::move(manifest)).IgnoreError(); });
  }

  // For long work, during which the hosts' tasks must go on.
  void BesideLoop(absl::FunctionRef<void()> work) { loop_.Run(WorkerPool::ForFiles().Run(work)); }

  void FollowSteps(int64_t now_ns) {
    if (now_ns < next_follow_ns_) return;
    const int64_t open_ns = now_ns - std::max(state().window.start_ns, state().history_until_ns);
    const v1::Manifest manifest = Snapshot();
    const std::vector<HostStepStatus> statuses = StepStatuses();
    bool has_enough = false;
    BesideLoop([&] {
      has_enough = LeastNs() == 0
                       ? steps_->Follow(manifest, statuses, now_ns)
                       : steps_->HasSeenEnough(manifest, statuses, now_ns) && open_ns >= LeastNs();
    });
    const int64_t after_ns = loop_.NowNs();
    if (has_enough) CloseWindowAt(after_ns + link_lead_ns_);
    // Reading events may take half of the time. Reports alone are worth far less of it.
    const int64_t rest_ns = (after_ns - now_ns) * (context_.plan.summary_kept != 0 ? 7 : 1);
    next_follow_ns_ = after_ns + std::max(kFollowStepsPeriodNs, rest_ns);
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
    if (state().IsWindowOver(stop_ns)) return;
    context_.schedule.Update([&](Schedule::State& state) { state.window.stop_ns = stop_ns; });
  }

  void EndTasks() {
    context_.schedule.Update([](Schedule::State& state) { state.is_abandoned = true; });
    // The cancelling is repeated, since a task may go on to another call before it sees this.
    while (tasks_.running() != 0) {
      for (HostCapture& host : hosts_) host.CancelCalls();
      loop_.RunUntil([&] { return tasks_.running() == 0; }, loop_.NsAfter(kTick));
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
    const Action action = observer_.OnTick({phase, state().window, [this] { return Progress(); },
                                            state().history_until_ns, context_.plan.steps,
                                            steps_ ? steps_->steps_so_far() : 0, LeastNs()});
    loop_.RunFor(kTick);
    return action;
  }

  bool Any(Stage stage) const {
    return std::any_of(hosts_.begin(), hosts_.end(),
                       [stage](const HostCapture& host) { return host.stage() == stage; });
  }

  bool AreAllDone() const {
    return !Any(Stage::kPreparing) && !Any(Stage::kPrepared) && !Any(Stage::kRecording);
  }

  bool HasAnyStarted() const {
    return std::any_of(hosts_.begin(), hosts_.end(), std::mem_fn(&HostCapture::has_started));
  }

  const Schedule::State& state() const { return context_.schedule.state(); }

  int64_t SlowestTripNs() const {
    int64_t slowest_ns = 0;
    for (size_t i = 0; i < hosts_.size(); ++i) {
      slowest_ns = std::max(slowest_ns, context_.clock.RoundTripNs(i));
    }
    return slowest_ns;
  }

  // Preparing took a connection and several calls for each host, so one call takes far less.
  void MeasureLinkLead() {
    int64_t preparing_ns = 0;
    for (const HostCapture& host : hosts_) {
      preparing_ns = std::max(preparing_ns, host.prepared_ns() - began_ns_);
    }
    link_lead_ns_ =
        2 * SlowestTripNs() + 4 * kLeadPerHostNs +
        std::min(kLeadPerHostNs * static_cast<int64_t>(hosts_.size()), preparing_ns / 2);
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
    const CommonWindow& window = state().window;
    manifest.set_start_ns(window.start_ns);
    manifest.set_stop_ns(window.stop_ns != 0 ? window.stop_ns : loop_.NowNs());
    manifest.set_history_until_ns(state().history_until_ns);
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

  EventLoop& loop_;
  CaptureContext context_;
  const bool expects_all_ranks_;
  SessionFolder folder_;
  CaptureObserver& observer_;
  std::deque<HostCapture> hosts_;
  TaskGroup tasks_{loop_};
  int64_t began_ns_ = 0;
  int64_t link_lead_ns_ = 0;           // How long it takes to tell every host something.
  std::optional<StepFollower> steps_;  // For a capture of steps.
  int64_t next_follow_ns_ = 0;
};

}  // namespace

absl::StatusOr<v1::Manifest> CaptureCluster(const ClusterPlan& plan, std::vector<LinkedHost> hosts,
                                            SessionFolder folder, CaptureObserver& observer,
                                            EventLoop& loop) {
  ASSIGN_OR_RETURN(const UniqueFd lock, LockSession(folder.path()));
  return ClusterCapture(plan, std::move(hosts), std::move(folder), observer, loop).Run();
}

}  // namespace planetrace
