#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/capture/capture_options.h"
#include "server/capture/capture_sign.h"
#include "server/capture/coordinator.h"
#include "server/capture/outside_members.h"
#include "server/capture/past_part.h"
#include "server/capture/process_filter.h"
#include "server/capture/spooled_capture.h"
#include "server/capture/step_status.h"
#include "server/capture/unreached_agents.h"
#include "server/counters/counter_sampler.h"
#include "server/recording/recording.h"

namespace planetrace {

// A capture that this daemon runs. It subscribes to the recording of each process that its filter
// matches, with its own window and tracers, and writes what it gets into its spool.
//
// One with `only_samples` is brief: its window opens at once, it takes no latecomers, and it ends
// as soon as each process has given its stacks.
class LiveCapture : public SpooledCapture, private Subscriber {
 public:
  static constexpr size_t kMaxProcesses = 4096;

  // What all of a daemon's captures share.
  struct Context {
    const CoordinatorOptions& options;
    const RecordingContext& recording;
    History* history;  // Null if the daemon keeps none.
    CaptureSign& sign;
    std::shared_ptr<SpoolBudget> spool_budget;
    std::function<void(const v1::CaptureReport&)> on_finish;
    std::function<std::vector<std::shared_ptr<Agent>>()> connected_agents;
    std::atomic<int>& read_from_outside;
    const UnreachedAgents& unreached;
  };
  static absl::StatusOr<std::shared_ptr<LiveCapture>> Create(const Context& context,
                                                             const Caller& caller,
                                                             const v1::PrepareRequest& request,
                                                             ProcessFilter filter);
  ~LiveCapture() override;

  // Takes in the processes that are there at the beginning.
  void AddAll(const std::vector<std::shared_ptr<Recording>>& recordings);
  // For one that has started since, or has a new rank or title. The caller wakes the recording.
  void AddLatecomer(const std::shared_ptr<Recording>& recording);
  void AwaitPrepared(absl::FunctionRef<bool()> is_cancelled);
  // For a capture of the past: how far back it can begin.
  int64_t HistoryReachNs() const { return DaemonNowNs() - past_->reach_ns(); }

  // Closes the window now. `reason`, if any, makes the host partial.
  void Interrupt(absl::string_view reason);
  void AwaitFinish();
  bool is_finished() const;
  const std::string& session_id() const { return request_.session_id(); }
  // Whose it is and when it ends, for `planetrace ps`.
  std::string Description() const;

  void Discard() override;
  int64_t NowNs() const override { return DaemonNowNs() + shift_ns_; }
  bool has_clock() const override { return true; }
  absl::Status Start(int64_t start_ns, int64_t stop_ns) override;
  void Stop(int64_t stop_ns) override;
  v1::CaptureReport Report() override;

 private:
  struct Member {
    std::shared_ptr<Recording> recording;
    Stage stage = Stage::kPreparing;
  };

  LiveCapture(const Context& context, const Caller& caller, const v1::PrepareRequest& request,
              ProcessFilter filter);

  Window window() const override;
  absl::Status Take(SharedChunk& chunk) override;
  void OnFollowing(uint32_t process_id) override;
  void SeeOpenEvents(uint32_t id, const Chunk& open) override { steps_.SeeOpenEvents(id, open); }
  void OnProgress(Stage stage, v1::Process process) override;

  bool is_brief() const { return request_.options().only_samples(); }
  // Whether it records for some time, so that processes which start meanwhile should join it.
  bool records_on() const { return !is_brief() && !IsAllPast(request_); }
  int64_t DaemonNowNs() const { return context_.recording.clock.NowNs(); }
  int64_t OnDaemonClock(int64_t time_ns) const;
  Window OnOwnClock(Window window) const;
  bool IsClosing() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetWindow(Window window) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Add(const std::shared_ptr<Recording>& recording, std::optional<uint64_t> share_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReconsiderCandidates();
  void LookOutside(int64_t now_ns);
  void AwaitNoneAt(Stage stage, absl::Duration patience, absl::FunctionRef<bool()> is_cancelled);
  v1::CaptureReport BuildReport() const;
  v1::CaptureReport BuildFinalReport() const;
  void StartCounters();
  Pause Step();
  void Finish();

  const Context& context_;
  const Caller caller_;
  const v1::PrepareRequest request_;
  const ProcessFilter filter_;
  const int64_t shift_ns_;                    // From the daemon's clock to this capture's.
  std::unique_ptr<CounterSampler> counters_;  // Null if none are wanted.
  OutsideMembers outside_;
  StepStatus steps_;
  std::unique_ptr<PastPart> past_;  // Null unless the window opens in the past.
  v1::CaptureReport final_report_;  // Set before `is_finished_`, and never again.
                                    // Only Step uses these.
  int64_t next_save_ns_ = 0;
  size_t process_count_ = 0;  // As of the last upkeep.
  int64_t next_reconsider_ns_ = 0;
  int64_t next_look_outside_ns_ = 0;

  mutable absl::Mutex mutex_;
  Window window_ ABSL_GUARDED_BY(mutex_);  // On the daemon's clock.
  // The three maps are keyed by the process's id. A member that has finished leaves only its
  // report.
  std::map<uint32_t, Member> members_ ABSL_GUARDED_BY(mutex_);
  std::map<uint32_t, v1::Process> reports_ ABSL_GUARDED_BY(mutex_);
  // Connected processes that the filter does not match, but may once they learn their ranks.
  std::map<uint32_t, std::shared_ptr<Recording>> candidates_ ABSL_GUARDED_BY(mutex_);
  std::array<size_t, 4> members_at_stage_ ABSL_GUARDED_BY(mutex_) = {};
  size_t filtered_out_ ABSL_GUARDED_BY(mutex_) = 0;
  v1::Host host_ ABSL_GUARDED_BY(mutex_);
  bool has_first_members_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_finished_ ABSL_GUARDED_BY(mutex_) = false;

  std::unique_ptr<Task> task_;  // Last, so that it ends before the rest is destroyed.
};

}  // namespace planetrace
