#pragma once

#include <memory>

#include "client/capture/capture_context.h"
#include "client/capture/clock_prober.h"
#include "client/capture/download.h"
#include "client/steps/step_follower.h"
#include "client/transport/dialer.h"
#include "client/transport/liveness.h"

namespace planetrace {

// Takes one host through a capture, as the Schedule directs.
//
//   kPreparing   asks the daemon to attach its tracers, and measures its clock
//   kPrepared    keeps probing the clock until the window is decided, then sends Start
//   kRecording   leaves the host to a HostRecording
//   kDone        also reached from any earlier stage, on a failure that Outcome then gives
//
// A look at stacks needs no common window and no clock, so it goes through these without a wait.
class HostCapture {
 public:
  using Stage = HostStage;

  // `index` is the host's place among the context's hosts.
  HostCapture(CaptureContext& context, size_t index, LinkedHost host);

  Task<> Run();

  Stage stage() const { return stage_; }
  int64_t prepared_ns() const { return prepared_ns_; }  // 0 until it is prepared.
  bool has_joined_peer_round() const { return prober_.has_joined_peer_round(); }
  Liveness& liveness() { return liveness_; }
  // Whether the daemon is in this capture under another address. Known once the stage is kDone.
  bool is_duplicate() const { return is_duplicate_; }
  // Where other hosts can probe this one's clock. It has no addresses if they cannot.
  const v1::PeerEndpoint& peer() const { return peer_; }
  HostProgress Progress() const;
  HostStepStatus StepStatus() const;
  // The host's entry in the manifest, as it would be if nothing more arrived.
  v1::Host Outcome() const;

  void CancelCalls();

  // For after Run. Release lets the daemon forget the capture, unless it still holds data that
  // `fetch` could get. Discard does so in any case.
  Task<> Release();
  Task<> Discard();

 private:
  void Enter(Stage stage);
  Task<absl::Status> Prepare();
  absl::Status TakePrepared(const v1::PrepareResponse& response);
  Task<> AskForStepTimes();
  Task<absl::Status> AwaitWindow();
  Task<absl::Status> Record();
  Task<absl::Status> Start(const v1::StartRequest& request);
  v1::StartRequest PlanStart();
  void CreateDownload();
  void Fail(const absl::Status& status);

  bool is_look() const { return context_.plan.options.only_samples(); }

  CaptureContext& context_;
  const Schedule::State& state_;
  const size_t index_;
  const std::shared_ptr<HostLink> link_;
  const std::string address_;
  const bool keeps_name_;  // The target names the host, so the daemon's own name is not used.
  ClockProber prober_;
  Liveness liveness_;
  Wakeup wake_;  // Set when the schedule or the download has changed.
  Stage stage_ = Stage::kPreparing;
  int64_t prepared_ns_ = 0;
  bool is_duplicate_ = false;
  bool has_history_ = false;  // Set only for a capture of the past.

  std::string capture_id_;
  v1::Host host_;  // The download keeps the entry once there is one.
  v1::PeerEndpoint peer_;
  std::map<uint32_t, int64_t> usual_step_ns_;  // By the process's id.
  std::unique_ptr<Download> download_;
};

}  // namespace planetrace
