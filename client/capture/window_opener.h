#pragma once

#include <functional>

#include "client/capture/capture_observer.h"
#include "client/capture/host_group.h"

namespace planetrace {

// Starts the hosts' tasks, and takes a capture up to where it records: steps 1 to 3 of
// cluster_capture.h. CANCELLED means that the observer stopped it before then.
class WindowOpener {
 public:
  using Phase = CaptureObserver::Phase;
  using Action = CaptureObserver::Action;

  // `tick` calls the observer, and lets the loop run for a moment.
  WindowOpener(CaptureContext& context, HostGroup& hosts, std::function<Action(Phase)> tick)
      : context_(context), loop_(context.loop), hosts_(hosts), tick_(std::move(tick)) {}

  // Returns when the window is open on the hosts, or all have failed.
  absl::Status OpenWindow();
  // A daemon takes a look at stacks as soon as it is prepared, so no host waits for another.
  absl::Status BeginLooks();

  // How long it takes to tell every host something.
  int64_t link_lead_ns() const { return link_lead_ns_; }

 private:
  using Stage = HostStage;

  absl::Status PrepareHosts();
  absl::Status AwaitHosts(HostGroup::Predicate is_awaited);
  absl::Status ChooseReference();
  void Nominate(size_t reference);
  absl::Status Await(Phase phase, absl::FunctionRef<bool()> is_reached);
  int64_t SlowestTripNs() const;
  void MeasureLinkLead();

  CaptureContext& context_;
  EventLoop& loop_;
  HostGroup& hosts_;
  const std::function<Action(Phase)> tick_;
  int64_t began_ns_ = 0;
  int64_t link_lead_ns_ = 0;
};

}  // namespace planetrace
