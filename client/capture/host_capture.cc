#include "client/capture/host_capture.h"

#include <algorithm>
#include <thread>

#include "absl/time/clock.h"
#include "client/session/manifest.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/clock/common_clock.h"

namespace planetrace {
namespace {

constexpr int64_t kMillisecondNs = 1'000'000;
constexpr int64_t kFollowTickNs = 100 * kMillisecondNs;
constexpr int64_t kStopToleranceNs = 20'000;

absl::Status Interrupted() { return absl::CancelledError("interrupted before the window opened"); }

}  // namespace

HostCapture::HostCapture(CaptureContext& context, size_t index, LinkedHost host)
    : context_(context),
      index_(index),
      link_(std::move(host.link)),
      keeps_name_(!host.target.name.empty()) {
  host_.set_name(FallbackName(host.target));
  host_.set_address(host.target.address);
}

void HostCapture::Run() {
  absl::Status status = Prepare();
  if (status.ok()) status = AwaitWindow();
  if (status.ok()) status = Start();
  if (status.ok()) {
    Follow(*download());
  } else {
    const std::lock_guard lock(mutex_);
    host_.clear_reason();
    Degrade(host_, kFailed, status.message());
    for (v1::Process& process : *host_.mutable_processes()) {
      Degrade(process, kFailed, "its host did not start");
    }
  }
  stage_ = Stage::kDone;
}

absl::Status HostCapture::Prepare() {
  const auto response =
      link_->Prepare(context_.prepare, context_.plan.prepare_timeout + kPrepareAllowance);
  is_duplicate_ = absl::IsAlreadyExists(response.status());
  RETURN_IF_ERROR(response.status());
  capture_id_ = response->capture_id();
  {
    const std::lock_guard lock(mutex_);
    const v1::Host dialled = std::exchange(host_, response->host());
    if (host_.name().empty() || keeps_name_) host_.set_name(dialled.name());
    host_.set_address(dialled.address());
    host_.clear_stream();
    peer_ = response->peer();
  }
  RETURN_IF_ERROR(ProbeFromClient());
  if (Clock({}).error_bound_ns() == kUnknownBound) {
    return absl::OutOfRangeError("the host's clock is not between 1970 and 2096: set it");
  }
  // Spread out, so that the hosts' probes do not delay each other.
  next_probe_ns_ =
      ClientNowNs() + ProbePeriodNs() / 2 +
      ProbePeriodNs() * static_cast<int64_t>(index_) / static_cast<int64_t>(context_.host_count);
  stage_ = Stage::kPrepared;
  return absl::OkStatus();
}

// Probing also tells the daemon that its client is still there.
absl::Status HostCapture::AwaitWindow() {
  for (Schedule::State state = context_.schedule.Get();;
       state = context_.schedule.Await(state, next_probe_ns_)) {
    if (state.is_abandoned) return Interrupted();
    if (state.window.start_ns != 0) return absl::OkStatus();
    if (state.peer_round != peer_round_) {
      if (state.reference != index_) AwaitTurn();
      ProbeFromPeer(state);
      peer_round_ = state.peer_round;
    } else if (ClientNowNs() >= next_probe_ns_) {
      Probe(state);
    }
  }
}

absl::Status HostCapture::Start() {
  const int64_t give_up_ns = ClientNowNs() + absl::ToInt64Nanoseconds(context_.plan.timeout);
  const CommonWindow window = context_.schedule.Get().window;
  const v1::HostClock clock = Clock(window);
  v1::StartRequest request;
  request.set_capture_id(capture_id_);
  request.set_start_ns(ToHostNs(clock, window.start_ns));
  if (window.stop_ns != 0) request.set_stop_ns(ToHostNs(clock, window.stop_ns));
  absl::Status status;
  while (absl::IsUnavailable(status = link_->Start(request, ShortTimeout()))) {
    if (context_.schedule.Get().is_abandoned) return Interrupted();
    if (ClientNowNs() >= give_up_ns) break;
    absl::SleepFor(absl::Nanoseconds(kFollowTickNs));
  }
  RETURN_IF_ERROR(status);
  sent_stop_ns_ = window.stop_ns;
  sent_host_stop_ns_ = request.stop_ns();

  const std::lock_guard lock(mutex_);
  v1::Host host = host_;
  host.mutable_stream()->set_file(SessionFolder::StreamName(index_));
  host.mutable_stream()->set_capture_id(capture_id_);
  host.mutable_stream()->set_via(context_.plan.via);
  download_ = std::make_unique<Download>(*link_, context_.folder, std::move(host),
                                         context_.plan.outlives_client && link_->IsDaemon());
  stage_ = Stage::kRecording;
  return absl::OkStatus();
}

void HostCapture::Follow(Download& download) {
  const Schedule& schedule = context_.schedule;
  std::thread reader([&] {
    download.Run({.timeout = context_.plan.timeout,
                  .is_window_open = [&] { return !schedule.Get().IsWindowOver(); },
                  .is_abandoned = [&] { return schedule.Get().is_abandoned; }});
  });
  bool has_probed_after = false;
  for (Schedule::State state = schedule.Get(); !state.is_abandoned;) {
    const bool was_over = download.is_over();
    const bool is_reachable = !absl::IsUnavailable(download.trouble());
    // After a full disk here the daemon records on, for `fetch`, and must be told when to stop.
    const bool is_recording = !state.IsWindowOver() && !download.LastReport().finished() &&
                              (!was_over || absl::IsAborted(download.trouble()));
    if (is_reachable && state.window.stop_ns != sent_stop_ns_) SendStop(state.window, false);
    const bool can_probe = is_reachable && (link_->IsDaemon() || was_over);
    if (can_probe && !has_probed_after && (!is_recording || ClientNowNs() >= next_probe_ns_)) {
      has_probed_after = !is_recording;
      if (has_probed_after) AwaitTurn();
      Probe(state);
      if (is_recording) SendStop(schedule.Get().window, true);
    }
    if (was_over && !is_recording) break;
    if (is_reachable && !was_over) download.Acknowledge(ShortTimeout());
    int64_t wake_ns = ClientNowNs() + (is_recording ? kFollowTickNs : kFollowTickNs / 20);
    if (is_recording && state.window.stop_ns != 0)
      wake_ns = std::min(wake_ns, state.window.stop_ns);
    state = schedule.Await(state, wake_ns);
  }
  reader.join();
}

// Each fit is better than the one that the window was first placed by, so the end is corrected.
void HostCapture::SendStop(const CommonWindow& window, bool only_to_correct) {
  if (window.stop_ns == 0) return;
  const v1::HostClock clock = Clock(window);
  v1::StopRequest request;
  request.set_capture_id(capture_id_);
  request.set_stop_ns(ToHostNs(clock, window.stop_ns));
  if (only_to_correct &&
      (std::abs(request.stop_ns() - sent_host_stop_ns_) < kStopToleranceNs ||
       window.stop_ns - ClientNowNs() < kFollowTickNs + context_.clock.RoundTripNs(index_))) {
    return;
  }
  if (absl::IsUnavailable(link_->Stop(request, ShortTimeout()))) return;
  sent_stop_ns_ = window.stop_ns;
  sent_host_stop_ns_ = request.stop_ns();
}

absl::Status HostCapture::ProbeFromClient() {
  const int trips = context_.host_count > 32 ? 12 : 48;
  ASSIGN_OR_RETURN(
      const auto samples,
      link_->ProbeClock(capture_id_, trips,
                        stage_ == Stage::kPreparing ? context_.plan.timeout : ShortTimeout()));
  context_.clock.AddClientTrips(index_, samples);
  return absl::OkStatus();
}

void HostCapture::ProbeFromPeer(const Schedule::State& state) {
  if (!state.reference || state.reference == index_ || state.peer.addresses().empty()) return;
  v1::ProbePeerRequest request;
  request.set_capture_id(capture_id_);
  *request.mutable_peer() = state.peer;
  const auto response = link_->ProbePeer(request, ShortTimeout());
  if (response.ok()) context_.clock.AddPeerTrips(index_, *response);
  const std::lock_guard lock(mutex_);
  peer_failure_ = MessageOf(response.status());
}

// Bursts that all came at once would wait in each other's way, and widen every bound.
void HostCapture::AwaitTurn() const {
  const absl::Duration turn =
      std::min(absl::Milliseconds(1), absl::Seconds(1) / static_cast<int64_t>(context_.host_count));
  absl::SleepFor(turn * static_cast<int64_t>(index_));
}

void HostCapture::Probe(const Schedule::State& state) {
  const bool has_peer = context_.clock.HasPeerTrips(index_);
  if (has_peer) ProbeFromPeer(state);
  if (!has_peer || !peer_failure_.empty()) ProbeFromClient().IgnoreError();
  next_probe_ns_ = ClientNowNs() + ProbePeriodNs();
}

v1::HostClock HostCapture::Clock(CommonWindow window) const {
  if (window.start_ns == 0) window.start_ns = ClientNowNs();
  if (window.stop_ns == 0) window.stop_ns = std::max(window.start_ns, ClientNowNs());
  return context_.clock.ClockOf(index_, window);
}

int64_t HostCapture::ProbePeriodNs() const {
  const int64_t period_ns = (500 + 10 * static_cast<int64_t>(context_.host_count)) * kMillisecondNs;
  return std::min(period_ns, absl::ToInt64Nanoseconds(context_.plan.lease / 4));
}

// For calls that will be repeated anyway, and must not hold up the next.
absl::Duration HostCapture::ShortTimeout() const {
  return std::max(context_.plan.timeout / 2, absl::Seconds(1));
}

Download* HostCapture::download() const {
  const std::lock_guard lock(mutex_);
  return download_.get();
}

v1::PeerEndpoint HostCapture::peer() const {
  const std::lock_guard lock(mutex_);
  return peer_;
}

HostProgress HostCapture::Progress() const {
  const std::lock_guard lock(mutex_);
  if (download_ != nullptr) return download_->Progress();
  return {.name = host_.name(),
          .processes = static_cast<uint64_t>(host_.processes_size()),
          .is_done = stage_ == Stage::kDone,
          .trouble = host_.status() == kFailed ? host_.reason() : ""};
}

v1::Host HostCapture::Outcome() const {
  const CommonWindow window = context_.schedule.Get().window;
  const v1::HostClock clock = Clock(window);
  const std::lock_guard lock(mutex_);
  v1::Host host = download_ != nullptr ? download_->Outcome() : host_;
  *host.mutable_clock() = clock;
  if (download_ == nullptr) {
    if (host.status() != kFailed) Degrade(host, kFailed, "the client ended before it started");
    return host;
  }
  if (!peer_failure_.empty() && !context_.clock.HasPeerTrips(index_)) {
    AddNote(host, "its clock was probed from the client: " + peer_failure_);
  }
  return host;
}

void HostCapture::Release(bool even_unfinished) {
  if (capture_id_.empty()) return;
  if (download_ != nullptr && !even_unfinished) return download_->ReleaseIfComplete(ShortTimeout());
  v1::ReleaseRequest request;
  request.set_capture_id(capture_id_);
  link_->Release(request, absl::Seconds(1)).IgnoreError();  // Or else its lease runs out.
}

}  // namespace planetrace
