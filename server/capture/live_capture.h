#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "server/capture/capture_sign.h"
#include "server/capture/coordinator.h"
#include "server/capture/process_filter.h"
#include "server/capture/spooled_capture.h"
#include "server/recording/buffer_budget.h"
#include "server/recording/process_recording.h"

namespace planetrace {

// A capture that this daemon runs: its window, its processes, and its end.
class LiveCapture : public SpooledCapture {
 public:
  static constexpr size_t kMaxProcesses = 4096;

  struct Setup {
    const CoordinatorOptions& options;
    std::shared_ptr<SpoolBudget> spool_budget;
    const Caller& caller;
    const v1::PrepareRequest& request;
    ProcessFilter filter;
    uint64_t serial;
    std::function<void(const v1::CaptureReport&)> on_finish;
  };
  static absl::StatusOr<std::shared_ptr<LiveCapture>> Create(Setup setup);
  ~LiveCapture() override;

  // Takes in the processes that are there at the beginning, and then each that comes later.
  void AddAll(const std::vector<std::shared_ptr<Agent>>& agents);
  bool AddLatecomer(const std::shared_ptr<Agent>& agent);
  void AwaitPrepared();

  // Closes the window now. `reason`, if any, makes the host partial.
  void Interrupt(absl::string_view reason);
  bool AwaitFinish(absl::Duration patience) const;
  bool is_finished() const { return finished_.HasBeenNotified(); }
  bool is_closing() const { return plan_.clock.NowPs() > plan_.stop_ps; }
  const std::string& session_id() const { return request_.session_id(); }
  // Who holds it and until when, for someone who has to wait.
  std::string Occupancy() const;

  void Discard() override;
  int64_t NowNs() const override { return plan_.clock.NowNs(); }
  absl::Status Start(int64_t start_ns, int64_t stop_ns) override;
  void Stop(int64_t stop_ns) override;
  v1::CaptureReport Report() override;

 private:
  explicit LiveCapture(Setup& setup);
  bool Add(const std::shared_ptr<Agent>& agent, uint64_t fair_bytes, bool is_latecomer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReconsiderFilteredOut();
  bool AnyIsAt(ProcessRecording::Stage stage) const;
  void AwaitNoneAt(ProcessRecording::Stage stage, absl::Duration patience);
  bool RetireFinished();
  v1::CaptureReport BuildReport(bool is_final) const;
  void StartCounters();
  void UpdateCounters();
  void FinishCounters();
  void Supervise();

  const CoordinatorOptions options_;
  const v1::PrepareRequest request_;
  const ProcessFilter filter_;
  const std::function<void(const v1::CaptureReport&)> on_finish_;
  CapturePlan plan_;
  std::optional<CaptureSign> sign_;

  mutable absl::Mutex mutex_;
  std::vector<std::unique_ptr<ProcessRecording>> recordings_ ABSL_GUARDED_BY(mutex_);
  std::vector<v1::Process> retired_ ABSL_GUARDED_BY(mutex_);
  std::set<uint32_t> agents_seen_ ABSL_GUARDED_BY(mutex_);
  size_t filtered_out_ ABSL_GUARDED_BY(mutex_) = 0;
  // Those of them that are still connected, by id. One may yet learn its rank or change its title.
  std::map<uint32_t, std::shared_ptr<Agent>> candidates_ ABSL_GUARDED_BY(mutex_);
  BufferBudget budget_ ABSL_GUARDED_BY(mutex_);
  v1::Host host_ ABSL_GUARDED_BY(mutex_);

  absl::Notification finished_;
  std::thread supervisor_;
};

}  // namespace planetrace
