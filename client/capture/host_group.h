#pragma once

#include <deque>
#include <vector>

#include "client/capture/host_capture.h"

namespace planetrace {

// The hosts of one capture, with their tasks.
class HostGroup {
 public:
  using Predicate = bool (*)(const HostCapture&);

  HostGroup(CaptureContext& context, std::vector<LinkedHost> hosts);

  size_t size() const { return hosts_.size(); }
  const HostCapture& operator[](size_t index) const { return hosts_[index]; }

  void Start();
  StragglerWait NewWait(Predicate is_awaited);
  // Ends what is still running. It must be called before the group is destroyed.
  void EndTasks();
  // For after EndTasks. If the capture has not begun, the daemons keep nothing for `fetch`.
  void Release(bool has_begun);

  bool Any(HostStage stage) const { return context_.counts.At(stage) != 0; }
  bool AreAllDone() const { return context_.counts.At(HostStage::kDone) == size(); }
  bool HasAnyStarted() const { return context_.counts.started != 0; }

  // The manifest as it would be if nothing more arrived.
  v1::Manifest Snapshot() const;
  // These have an entry for each host of the manifest.
  std::vector<HostProgress> Progress() const;
  std::vector<HostStepStatus> StepStatuses() const;

 private:
  CaptureContext& context_;
  const bool expects_all_ranks_;
  std::deque<HostCapture> hosts_;
  TaskGroup tasks_{context_.loop};
};

}  // namespace planetrace
