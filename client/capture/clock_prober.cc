#include "client/capture/clock_prober.h"

#include <algorithm>

#include "proto/base/contract.h"
#include "proto/base/status.h"

namespace planetrace {

absl::Status ClockProber::Begin(const std::string& capture_id) {
  capture_id_ = capture_id;
  RETURN_IF_ERROR(ProbeFromClient(context_.plan.timeout));
  // The fit ignores readings that it could not subtract without overflow.
  if (Fit({}).error_bound_ns() == kUnknownBound) {
    return absl::OutOfRangeError("the host's clock is not between 1970 and 2096: set it");
  }
  // The hosts' periodic probes are spread over the period, so that they do not delay each other.
  const int64_t phase_ns =
      PeriodNs() * static_cast<int64_t>(index_) / static_cast<int64_t>(context_.host_count);
  next_probe_ns_ = context_.time.NowNs() + PeriodNs() / 2 + phase_ns;
  return absl::OkStatus();
}

void ClockProber::TryReference(const Schedule::State& state) {
  if (state.reference == index_) return;
  Stagger();
  ProbeReference(state);
}

void ClockProber::Probe(const Schedule::State& state) {
  const bool has_reached_reference = context_.clock.HasPeerTrips(index_);
  if (has_reached_reference) ProbeReference(state);
  if (!has_reached_reference || !peer_error().empty()) {
    ProbeFromClient(context_.ShortTimeout()).IgnoreError();  // The bound will just be wider.
  }
  next_probe_ns_ = context_.time.NowNs() + PeriodNs();
}

void ClockProber::ProbeLast(const Schedule::State& state) {
  if (context_.plan.options.only_samples()) return;
  Stagger();
  Probe(state);
}

absl::Status ClockProber::ProbeFromClient(absl::Duration timeout) {
  const int trips = context_.plan.options.only_samples() ? 1 : context_.host_count > 32 ? 12 : 48;
  ASSIGN_OR_RETURN(const auto samples, link_.ProbeClock(capture_id_, trips, timeout));
  context_.clock.AddClientTrips(index_, samples);
  return absl::OkStatus();
}

void ClockProber::ProbeReference(const Schedule::State& state) {
  if (!state.reference || state.reference == index_ || state.peer.addresses().empty()) return;
  v1::ProbePeerRequest request;
  request.set_capture_id(capture_id_);
  *request.mutable_peer() = state.peer;
  const auto response = link_.ProbePeer(request, context_.ShortTimeout());
  if (response.ok()) context_.clock.AddPeerTrips(index_, *response);
  const absl::MutexLock lock(&mutex_);
  peer_error_ = MessageOf(response.status());
}

// For probes that all hosts make at the same moment. Their bursts would queue behind each other,
// and a slower trip gives a wider bound. So each host waits a little longer than the one before.
void ClockProber::Stagger() const {
  const absl::Duration step =
      std::min(absl::Milliseconds(1), absl::Seconds(1) / static_cast<int64_t>(context_.host_count));
  context_.time.SleepFor(step * static_cast<int64_t>(index_));
}

// The period grows with the cluster, but stays short enough to renew the lease several times.
int64_t ClockProber::PeriodNs() const {
  const absl::Duration period =
      absl::Milliseconds(500 + 10 * static_cast<int64_t>(context_.host_count));
  return absl::ToInt64Nanoseconds(std::min(period, context_.plan.lease / 4));
}

v1::HostClock ClockProber::Fit(CommonWindow window) const {
  if (window.start_ns == 0) window.start_ns = context_.time.NowNs();
  if (window.stop_ns == 0) window.stop_ns = std::max(window.start_ns, context_.time.NowNs());
  return context_.clock.ClockOf(index_, window);
}

std::string ClockProber::peer_error() const {
  const absl::MutexLock lock(&mutex_);
  return peer_error_;
}

}  // namespace planetrace
