#include "client/capture/host_recording.h"

#include <algorithm>

#include "proto/clock/common_clock.h"

namespace planetrace {
namespace {

constexpr absl::Duration kStopRetryPause = absl::Milliseconds(100);
// A correction of the window's end needs this much time, and a round trip, to arrive before it.
constexpr int64_t kStopCorrectionLeadNs = 100'000'000;
// A smaller correction of the window's end is not worth a call.
constexpr int64_t kMinStopCorrectionNs = 20'000;

}  // namespace

HostRecording::HostRecording(CaptureContext& context, HostLink& link, ClockProber& prober,
                             Download& download, Wakeup& wake, const v1::StartRequest& started,
                             int64_t stop_ns)
    : context_(context),
      state_(context.schedule.state()),
      link_(link),
      prober_(prober),
      download_(download),
      wake_(wake),
      capture_id_(started.capture_id()),
      sent_stop_ns_(stop_ns),
      sent_host_stop_ns_(started.stop_ns()) {}

Task<> HostRecording::Run() {
  TaskGroup reader;
  reader.Start(download_.Run());
  Task<> follower = context_.plan.options.only_samples() ? EndLook() : FollowSchedule();
  co_await follower;
  co_await reader.Join();
}

// A daemon ends a look at stacks by itself, unless it is too old to know of those.
Task<> HostRecording::EndLook() {
  const int64_t end_ns =
      context_.loop.NsAfter(context_.plan.duration.value_or(absl::InfiniteDuration()));
  while (context_.loop.NowNs() < end_ns) {
    if (download_.is_over() || state_.is_abandoned) co_return;
    co_await wake_.Wait(end_ns);
  }
  v1::StopRequest request;
  request.set_capture_id(capture_id_);
  const absl::Status status = co_await link_.Stop(request, context_.ShortTimeout());
  status.IgnoreError();
}

// Returns once the download has ended and the host needs to be told nothing more.
Task<> HostRecording::FollowSchedule() {
  const EventLoop& loop = context_.loop;
  bool has_probed_last = false;
  while (!state_.is_abandoned) {
    const bool is_download_over = download_.is_over();
    // While the download cannot reach the host, other calls would only wait out their timeouts.
    const bool is_reachable = !absl::IsUnavailable(download_.error());
    // If the download ended because this disk is full, the daemon goes on recording for `fetch`.
    // It must then still be told when to stop.
    const bool is_recording = !state_.IsWindowOver(loop.NowNs()) &&
                              !download_.last_report().finished() &&
                              (!is_download_over || download_.has_disk_error());
    // An XLA server is probed with empty profiles, which it refuses while the real one runs.
    const bool may_probe =
        is_reachable && (link_.IsDaemon() || is_download_over) && !has_probed_last;

    if (is_reachable && state_.window.stop_ns != sent_stop_ns_) co_await SendStop();
    if (may_probe && !prober_.has_joined_peer_round()) {
      co_await prober_.JoinPeerRound();  // It came late.
    }
    if (may_probe && !is_recording) {
      co_await prober_.ProbeLast();
      has_probed_last = true;
    } else if (may_probe && loop.NowNs() >= prober_.next_probe_ns()) {
      co_await prober_.Probe();
      if (ShouldCorrectStop()) co_await SendStop();
    }

    if (is_download_over && !is_recording) co_return;
    if (is_reachable && !is_download_over) co_await download_.Acknowledge(context_.ShortTimeout());

    int64_t wake_ns = kNoDeadline;
    if (is_recording && state_.window.stop_ns != 0) wake_ns = state_.window.stop_ns;
    if (is_recording && may_probe) wake_ns = std::min(wake_ns, prober_.next_probe_ns());
    if (is_reachable && state_.window.stop_ns != sent_stop_ns_) {
      wake_ns = std::min(wake_ns, loop.NsAfter(kStopRetryPause));
    }
    co_await wake_.Wait(wake_ns);
  }
}

int64_t HostRecording::HostStopNs() const {
  return ToHostNs(prober_.Fit(state_.window), state_.window.stop_ns);
}

// If the host cannot be reached, the end does not count as sent, and the caller will try again.
Task<> HostRecording::SendStop() {
  const int64_t stop_ns = state_.window.stop_ns;
  v1::StopRequest request;
  request.set_capture_id(capture_id_);
  request.set_stop_ns(HostStopNs());
  const absl::Status status = co_await link_.Stop(request, context_.ShortTimeout());
  if (absl::IsUnavailable(status)) co_return;
  sent_stop_ns_ = stop_ns;
  sent_host_stop_ns_ = request.stop_ns();
}

// The host was told the window's end by an early fit of its clock, which knew little of the drift.
// Each probe improves the fit, so the end is sent again, provided that it can arrive in time.
bool HostRecording::ShouldCorrectStop() const {
  if (state_.window.stop_ns == 0) return false;
  const int64_t left_ns = state_.window.stop_ns - context_.loop.NowNs();
  return left_ns >= kStopCorrectionLeadNs + prober_.RoundTripNs() &&
         std::abs(HostStopNs() - sent_host_stop_ns_) >= kMinStopCorrectionNs;
}

}  // namespace planetrace
