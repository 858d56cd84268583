#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>

#include "client/capture/cluster_plan.h"
#include "client/capture/download.h"
#include "client/capture/schedule.h"
#include "client/transport/dialer.h"

namespace planetrace {

// What the hosts of one capture share.
struct CaptureContext {
  const ClusterPlan plan;
  const v1::PrepareRequest prepare;
  const std::filesystem::path folder;
  const size_t host_count;
  ClusterClock clock{host_count};
  Schedule schedule;
};

// One host's way through a capture. One thread calls Run; any may call the rest.
class HostCapture {
 public:
  enum class Stage { kPreparing, kPrepared, kRecording, kDone };

  HostCapture(CaptureContext& context, size_t index, LinkedHost host);

  void Run();

  Stage stage() const { return stage_; }
  // The last of the schedule's peer rounds that this host is through with.
  int peer_round() const { return peer_round_; }
  // The daemon is in this capture under another address. Known once the stage is kDone.
  bool is_duplicate() const { return is_duplicate_; }
  v1::PeerEndpoint peer() const;
  HostProgress Progress() const;
  // The manifest's entry as it would be if nothing more came.
  v1::Host Outcome() const;

  void CancelCalls() { link_->CancelCalls(); }
  // After Run: lets the daemon forget the capture, unless it holds data that is not here.
  void Release(bool even_unfinished);

 private:
  absl::Status Prepare();
  absl::Status AwaitWindow();
  absl::Status Start();
  void Follow(Download& download);

  absl::Status ProbeFromClient();
  void ProbeFromPeer(const Schedule::State& state);
  void AwaitTurn() const;
  void Probe(const Schedule::State& state);
  void SendStop(const CommonWindow& window, bool only_to_correct);
  v1::HostClock Clock(CommonWindow window) const;
  int64_t ProbePeriodNs() const;
  absl::Duration ShortTimeout() const;
  Download* download() const;

  CaptureContext& context_;
  const size_t index_;
  const std::unique_ptr<HostLink> link_;
  const bool keeps_name_;
  std::atomic<Stage> stage_ = Stage::kPreparing;
  std::atomic<int> peer_round_ = 0;
  std::atomic<bool> is_duplicate_ = false;

  // Run's own.
  std::string capture_id_;
  int64_t next_probe_ns_ = 0;
  int64_t sent_stop_ns_ = 0;       // On the common clock,
  int64_t sent_host_stop_ns_ = 0;  // and as the host was told.

  mutable std::mutex mutex_;
  v1::Host host_;
  v1::PeerEndpoint peer_;
  std::string peer_failure_;
  std::unique_ptr<Download> download_;
};

}  // namespace planetrace
