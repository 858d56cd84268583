#pragma once

#include <atomic>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "client/capture/capture_context.h"
#include "client/capture/clock_prober.h"
#include "client/capture/download.h"
#include "client/steps/step_follower.h"
#include "client/transport/dialer.h"

namespace planetrace {

// Takes one host through a capture, as the Schedule directs.
//
//   kPreparing   asks the daemon to attach its tracers, and measures its clock
//   kPrepared    keeps probing the clock until the window is decided, then sends Start
//   kRecording   downloads on a second thread, and tells the daemon when the window's end moves
//   kDone        also reached from any earlier stage, on a failure that Outcome then gives
//
// One thread calls Run. Any thread may call the other methods.
class HostCapture {
 public:
  enum class Stage { kPreparing, kPrepared, kRecording, kDone };

  // `index` is the host's place among the context's hosts.
  HostCapture(CaptureContext& context, size_t index, LinkedHost host);

  void Run();

  Stage stage() const { return stage_; }
  // The last of the schedule's peer rounds that this host has completed.
  int peer_round() const { return peer_round_; }
  // Whether the daemon is in this capture under another address. Known once the stage is kDone.
  bool is_duplicate() const { return is_duplicate_; }
  // For a capture of the past, once it is prepared: where its history begins, by the client's
  // clock. 0 if it keeps none.
  int64_t history_since_ns() const { return history_since_ns_; }
  // Where other hosts can probe this one's clock. It has no addresses if they cannot.
  v1::PeerEndpoint peer() const;
  HostProgress Progress() const;
  HostStepStatus StepStatus() const;
  // The host's entry in the manifest, as it would be if nothing more arrived.
  v1::Host Outcome() const;

  void CancelCalls() { link_->CancelCalls(); }

  // For after Run. Release lets the daemon forget the capture, unless it still holds data that
  // `fetch` could get. Discard does so in any case.
  void Release();
  void Discard();

 private:
  absl::Status Prepare();
  void AskForStepTimes();
  absl::Status AwaitWindow();
  absl::Status Start();
  void Record(Download& download);
  void FollowSchedule(Download& download);
  void Fail(const absl::Status& status);

  void SendStop(const CommonWindow& window);
  void CorrectStop(const CommonWindow& window);
  int64_t HostStopNs(const CommonWindow& window) const;
  Download* download() const;

  CaptureContext& context_;
  const size_t index_;
  const std::shared_ptr<HostLink> link_;
  const std::string address_;
  const bool keeps_name_;  // The target names the host, so the daemon's own name is not used.
  ClockProber prober_;
  std::atomic<Stage> stage_ = Stage::kPreparing;
  std::atomic<int> peer_round_ = 0;
  std::atomic<bool> is_duplicate_ = false;
  std::atomic<int64_t> history_since_ns_ = 0;

  // Only Run's thread writes these.
  std::string capture_id_;
  int64_t sent_stop_ns_ = 0;       // The last end of the window that the host was told.
  int64_t sent_host_stop_ns_ = 0;  // The same, on the host's clock as it was fitted then.

  mutable absl::Mutex mutex_;
  v1::Host host_ ABSL_GUARDED_BY(mutex_);  // The download keeps the entry once there is one.
  v1::PeerEndpoint peer_ ABSL_GUARDED_BY(mutex_);
  std::map<uint32_t, int64_t> usual_step_ns_ ABSL_GUARDED_BY(mutex_);  // By the process's id.
  std::unique_ptr<Download> download_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
