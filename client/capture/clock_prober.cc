#include "client/capture/clock_prober.h"

#include <algorithm>

#include "proto/base/contract.h"
#include "proto/base/status.h"

namespace planetrace {

Task<absl::Status> ClockProber::Begin(const std::string& capture_id) {
  capture_id_ = capture_id;
  CO_RETURN_IF_ERROR(co_await ProbeFromClient(context_.plan.timeout));
  // The fit ignores readings that it could not subtract without overflow.
  if (Fit({}).error_bound_ns() == kUnknownBound) {
    co_return absl::OutOfRangeError("the host's clock is not between 1970 and 2096: set it");
  }
  // The hosts' periodic probes are spread over the period, so that they do not delay each other.
  const int64_t phase_ns =
      PeriodNs() * static_cast<int64_t>(index_) / static_cast<int64_t>(context_.host_count);
  next_probe_ns_ = context_.loop.NowNs() + PeriodNs() / 2 + phase_ns;
  co_return absl::OkStatus();
}

Task<> ClockProber::JoinPeerRound() {
  const Schedule::State& state = context_.schedule.state();
  const int round = state.peer_round;
  if (state.reference && state.reference != index_) {
    co_await Stagger();
    co_await ProbeReference();
  }
  peer_round_ = round;
}

Task<> ClockProber::Probe() {
  const bool has_reached_reference = context_.clock.HasPeerTrips(index_);
  if (has_reached_reference) co_await ProbeReference();
  if (!has_reached_reference || !peer_error_.empty()) {
    const absl::Status status = co_await ProbeFromClient(context_.ShortTimeout());
    status.IgnoreError();  // The bound will just be wider.
  }
  next_probe_ns_ = context_.loop.NowNs() + PeriodNs();
}

Task<> ClockProber::ProbeLast() {
  co_await Stagger();
  co_await Probe();
}

Task<absl::Status> ClockProber::ProbeFromClient(absl::Duration timeout) {
  // With many hosts, more trips would only wait for each other.
  const int trips = context_.host_count <= 32 ? 48 : context_.host_count <= 128 ? 12 : 3;
  const auto samples = co_await link_.ProbeClock(capture_id_, trips, timeout);
  if (samples.ok()) context_.clock.AddClientTrips(index_, *samples);
  co_return samples.status();
}

Task<> ClockProber::ProbeReference() {
  const Schedule::State& state = context_.schedule.state();
  const std::optional<size_t> reference = state.reference;
  if (!reference || reference == index_ || state.peer.addresses().empty()) co_return;
  v1::ProbePeerRequest request;
  request.set_capture_id(capture_id_);
  *request.mutable_peer() = state.peer;
  const auto response = co_await link_.ProbePeer(request, context_.ShortTimeout());
  if (state.reference != reference) co_return;  // The answer came so late that another was chosen.
  if (response.ok()) context_.clock.AddPeerTrips(index_, *response);
  peer_error_ = MessageOf(response.status());
}

// For probes that all hosts make at the same moment. Their bursts would queue behind each other,
// which widens the bound and overflows the reference's socket. So each host waits a little longer
// than the one before, and at least as long as the reference takes to answer a burst.
Task<> ClockProber::Stagger() const {
  const absl::Duration step =
      std::clamp(absl::Milliseconds(100) / static_cast<int64_t>(context_.host_count),
                 absl::Microseconds(300), absl::Milliseconds(1));
  return Sleep(step * static_cast<int64_t>(index_));
}

// The period grows with the cluster, but stays short enough to renew the lease several times.
int64_t ClockProber::PeriodNs() const {
  const absl::Duration period =
      absl::Milliseconds(500 + 10 * static_cast<int64_t>(context_.host_count));
  return absl::ToInt64Nanoseconds(std::min(period, context_.plan.lease / 4));
}

v1::HostClock ClockProber::Fit(CommonWindow window) const {
  if (window.start_ns == 0) window.start_ns = context_.loop.NowNs();
  if (window.stop_ns == 0) window.stop_ns = std::max(window.start_ns, context_.loop.NowNs());
  return context_.clock.ClockOf(index_, window);
}

}  // namespace planetrace
