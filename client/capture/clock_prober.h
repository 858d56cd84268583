#pragma once

#include <string>

#include "client/capture/capture_context.h"
#include "client/transport/host_link.h"

namespace planetrace {

// Measures one host's clock throughout a capture, and feeds the round trips to the ClusterClock.
//
// A probe is a burst of round trips. Those from the host to the reference host stay inside the
// cluster and are the more precise. Those from the client are used where that does not work. Any
// probe also renews the capture's lease on the daemon.
class ClockProber {
 public:
  ClockProber(CaptureContext& context, size_t index, HostLink& link)
      : context_(context), index_(index), link_(link) {}

  // The first probe, which fails if the host's clock cannot be measured.
  Task<absl::Status> Begin(const std::string& capture_id);
  // Has the host probe the candidate for the reference that the schedule names.
  Task<> JoinPeerRound();
  bool has_joined_peer_round() const { return peer_round_ == context_.schedule.state().peer_round; }
  // A periodic probe, which is due at next_probe_ns.
  Task<> Probe();
  // The probe after the window. With trips on both sides of the window, the fit interpolates.
  Task<> ProbeLast();

  int64_t RoundTripNs() const { return context_.clock.RoundTripNs(index_); }
  int64_t next_probe_ns() const { return next_probe_ns_; }

  // The best fit so far. Ends of the window that are not decided yet count as now.
  v1::HostClock Fit(CommonWindow window) const;
  // Why the last probe of the reference failed. Empty if it did not.
  const std::string& peer_error() const { return peer_error_; }

 private:
  Task<absl::Status> ProbeFromClient(absl::Duration timeout);
  Task<> ProbeReference();
  Task<> Stagger() const;
  int64_t PeriodNs() const;

  CaptureContext& context_;
  const size_t index_;
  HostLink& link_;
  std::string capture_id_;
  int64_t next_probe_ns_ = 0;
  int peer_round_ = 0;  // The last that this host has completed.
  std::string peer_error_;
};

}  // namespace planetrace
