#include "client/capture/cluster_capture.h"

#include <algorithm>

#include "client/async/worker_pool.h"
#include "client/capture/host_group.h"
#include "client/capture/window_opener.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace {
namespace {

using Phase = CaptureObserver::Phase;
using Stage = HostCapture::Stage;
using Action = CaptureObserver::Action;

constexpr absl::Duration kTick = absl::Milliseconds(5);
constexpr int64_t kSavePeriodNs = 1'000'000'000;
constexpr int64_t kFollowStepsPeriodNs = 50'000'000;
// After the window's end, how long an abandoned capture still tries to tell the hosts of it.
constexpr int64_t kStopGraceNs = 500'000'000;

// Decides what concerns all hosts. At each tick it calls the observer and lets the loop run.
class ClusterCapture {
 public:
  ClusterCapture(const ClusterPlan& plan, std::vector<LinkedHost> hosts, SessionFolder folder,
                 CaptureObserver& observer, EventLoop& loop)
      : loop_(loop),
        context_{plan, PrepareRequestFor(plan), folder.path(), hosts.size(), loop},
        folder_(std::move(folder)),
        observer_(observer),
        hosts_(context_, std::move(hosts)),
        opener_(context_, hosts_, [this](Phase phase) { return Tick(phase); }) {
    if (plan.steps != 0) steps_.emplace(folder_.path(), plan.steps, plan.duration.has_value());
  }

  absl::StatusOr<v1::Manifest> Run() {
    absl::Status status;
    if (!context_.plan.IsScratch()) status = folder_.ReserveSpace(hosts_.size());
    if (status.ok()) {
      status = context_.plan.options.only_samples() ? opener_.BeginLooks() : opener_.OpenWindow();
    }
    const bool has_begun = status.ok() && hosts_.HasAnyStarted();
    if (has_begun) Record();
    hosts_.EndTasks();
    v1::Manifest manifest = hosts_.Snapshot();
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
    hosts_.Release(has_begun);
    RETURN_IF_ERROR(status);
    if (has_begun && steps_ && LeastNs() == 0) RETURN_IF_ERROR(KeepOnlySteps(manifest));
    return manifest;
  }

 private:
  // Returns when every host is done, or the observer abandons the download.
  void Record() {
    // The manifest is saved before the user is told that recording has begun, so that a client that
    // is killed from then on leaves enough for `fetch`.
    SaveForFetch();
    int64_t save_ns = loop_.NowNs() + kSavePeriodNs / 4;
    Action action = Tick(Phase::kRecording);
    StragglerWait latecomers =
        hosts_.NewWait([](const HostCapture& host) { return host.stage() == Stage::kPreparing; });
    while (MayMoreArrive(latecomers)) {
      const int64_t now_ns = loop_.NowNs();
      if (action != Action::kContinue) CloseWindowAt(now_ns + opener_.link_lead_ns());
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

  bool MayMoreArrive(StragglerWait& latecomers) const {
    const ClusterPlan& plan = context_.plan;
    // This is asked first, so that its pings go out while the other hosts download.
    const bool awaits_none =
        latecomers.IsOver(!plan.awaits_silent_hosts && context_.counts.with_processes != 0);
    if (hosts_.Any(Stage::kPrepared) || hosts_.Any(Stage::kRecording)) return true;
    // A host that is not even prepared when the window has closed has nothing to give but its past.
    return !awaits_none &&
           (plan.last || plan.options.only_samples() || !state().IsWindowOver(loop_.NowNs()));
  }

  // Only the last save must succeed, and that one has disk space held back for it.
  void SaveForFetch() {
    if (context_.plan.IsScratch()) return;
    v1::Manifest manifest = hosts_.Snapshot();
    BesideLoop([&] { folder_.Save(std::move(manifest)).IgnoreError(); });
  }

  // For long work, during which the hosts' tasks must go on.
  void BesideLoop(absl::FunctionRef<void()> work) { loop_.Run(WorkerPool::ForFiles().Run(work)); }

  void FollowSteps(int64_t now_ns) {
    if (now_ns < next_follow_ns_) return;
    const int64_t open_ns = now_ns - std::max(state().window.start_ns, state().history_until_ns);
    const v1::Manifest manifest = hosts_.Snapshot();
    const std::vector<HostStepStatus> statuses = hosts_.StepStatuses();
    bool has_enough = false;
    BesideLoop([&] {
      has_enough = LeastNs() == 0
                       ? steps_->Follow(manifest, statuses, now_ns)
                       : steps_->HasSeenEnough(manifest, statuses, now_ns) && open_ns >= LeastNs();
    });
    const int64_t after_ns = loop_.NowNs();
    if (has_enough) CloseWindowAt(after_ns + opener_.link_lead_ns());
    // Reading events may take half of the time. Reports alone are worth far less of it.
    const int64_t rest_ns = (after_ns - now_ns) * (context_.plan.summary_kept != 0 ? 7 : 1);
    next_follow_ns_ = after_ns + std::max(kFollowStepsPeriodNs, rest_ns);
  }

  int64_t LeastNs() const {
    return absl::ToInt64Nanoseconds(context_.plan.least_duration.value_or(absl::ZeroDuration()));
  }

  // The whole session is saved by now, and each stream is replaced only once all are trimmed.
  absl::Status KeepOnlySteps(v1::Manifest& manifest) {
    const StepChoice choice = steps_->Finish(hosts_.StepStatuses(), manifest);
    if (const absl::Status trimmed = TrimToSteps(choice, folder_.path(), manifest); !trimmed.ok()) {
      manifest.add_warnings(ValidUtf8(
          "the session holds more than the steps that were asked for: " + MessageOf(trimmed)));
    }
    return folder_.Save(manifest);
  }

  // The end only ever moves to an earlier time.
  void CloseWindowAt(int64_t stop_ns) {
    if (state().IsWindowOver(stop_ns)) return;
    context_.schedule.Update([&](Schedule::State& state) { state.window.stop_ns = stop_ns; });
  }

  Action Tick(Phase phase) {
    const Action action = observer_.OnTick(
        {phase, state().window, [this] { return hosts_.Progress(); }, state().history_until_ns,
         context_.plan.steps, steps_ ? steps_->steps_so_far() : 0, LeastNs()});
    loop_.RunFor(kTick);
    return action;
  }

  const Schedule::State& state() const { return context_.schedule.state(); }

  EventLoop& loop_;
  CaptureContext context_;
  SessionFolder folder_;
  CaptureObserver& observer_;
  HostGroup hosts_;
  WindowOpener opener_;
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
