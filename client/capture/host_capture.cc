#include "client/capture/host_capture.h"

#include <algorithm>

#include "client/session/manifest.h"
#include "proto/base/contract.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/clock/common_clock.h"

namespace planetrace {
namespace {

// How often the host's thread looks at the download. Once the window is over it looks more often,
// since the user is then waiting for it.
constexpr int64_t kRecordingPollNs = 100'000'000;
constexpr int64_t kDrainingPollNs = 5'000'000;
constexpr absl::Duration kStartRetryPause = absl::Milliseconds(100);
// A smaller correction of the window's end is not worth a call.
constexpr int64_t kMinStopCorrectionNs = 20'000;

absl::Status Interrupted() { return absl::CancelledError("interrupted before the window opened"); }

}  // namespace

HostCapture::HostCapture(CaptureContext& context, size_t index, LinkedHost host)
    : context_(context),
      index_(index),
      link_(std::move(host.link)),
      address_(host.target.address),
      keeps_name_(!host.target.name.empty()),
      prober_(context, index, *link_) {
  host_.set_name(FallbackName(host.target));
  host_.set_address(host.target.address);
}

void HostCapture::Run() {
  absl::Status status = Prepare();
  if (status.ok()) status = AwaitWindow();
  if (status.ok()) status = Start();
  if (status.ok()) {
    Record(*download());
  } else {
    Fail(status);
  }
  stage_ = Stage::kDone;
}

void HostCapture::Fail(const absl::Status& status) {
  const absl::MutexLock lock(&mutex_);
  host_.clear_reason();  // What the daemon said while it prepared no longer matters.
  Degrade(host_, kFailed, status.message());
  for (v1::Process& process : *host_.mutable_processes()) {
    Degrade(process, kFailed, "its host did not start");
  }
}

// A daemon's refusal, such as for a user who has too many captures running, is worded for the user
// and becomes the host's reason as it is.
absl::Status HostCapture::Prepare() {
  const ClusterPlan& plan = context_.plan;
  if (const auto lost = plan.lost_hosts.find(address_); lost != plan.lost_hosts.end()) {
    return absl::UnavailableError(lost->second);
  }
  auto response = link_->Prepare(context_.prepare, plan.prepare_timeout + kPrepareAllowance);
  if (plan.last && plan.is_history_optional && absl::IsFailedPrecondition(response.status())) {
    v1::PrepareRequest from_now_on = context_.prepare;
    from_now_on.clear_history_ns();
    response = link_->Prepare(from_now_on, plan.prepare_timeout + kPrepareAllowance);
  }
  is_duplicate_ = absl::IsAlreadyExists(response.status());
  RETURN_IF_ERROR(response.status());
  capture_id_ = response->capture_id();
  {
    const absl::MutexLock lock(&mutex_);
    const v1::Host dialled = std::exchange(host_, response->host());
    if (host_.name().empty() || keeps_name_) host_.set_name(dialled.name());
    host_.set_address(dialled.address());
    host_.clear_stream();  // It names a file on this disk, which a daemon must not choose.
    peer_ = response->peer();
  }
  if (plan.last && (response->has_history_reach_ns() || !plan.is_history_optional)) {
    if (!response->has_history_reach_ns()) {
      return absl::UnimplementedError(link_->IsDaemon()
                                          ? "its daemon is too old to keep a history: upgrade it, "
                                            "and start it with --history 5min"
                                          : "it is no planetrace daemon, and so has no history");
    }
    history_since_ns_ =
        context_.time.NowNs() -
        std::clamp<int64_t>(response->history_reach_ns(), 0, 2 * context_.prepare.history_ns());
  }
  if (plan.steps != 0 && !plan.least_duration) {
    if (response->steps() == 0) {
      return absl::UnimplementedError(
          link_->IsDaemon()
              ? "its daemon is too old for --steps: upgrade it, or capture with -d alone"
              : "it is no planetrace daemon, which --steps needs: capture with -d alone");
    }
    if (!context_.plan.duration) AskForStepTimes();
  }
  RETURN_IF_ERROR(prober_.Begin(capture_id_));
  stage_ = Stage::kPrepared;
  return absl::OkStatus();
}

// A history knows each job's pace, and so how long a step is worth waiting for. Without one, or if
// this call fails, the wait goes by what the capture itself sees.
void HostCapture::AskForStepTimes() {
  v1::ListProcessesRequest request;
  request.set_protocol_version(kProtocolVersion);
  *request.mutable_filter() = context_.plan.filter;
  request.set_progress(true);
  const auto response = link_->ListProcesses(request, context_.ShortTimeout());
  if (!response.ok()) return;
  const absl::MutexLock lock(&mutex_);
  for (const v1::Progress& progress : response->history().progress()) {
    usual_step_ns_[progress.process_id()] = std::clamp<int64_t>(
        std::max(progress.usual_step_ns(), progress.last_step().duration_ns()), 0, kDayNs);
  }
}

// The probes go on during the wait, since they also keep the daemon's lease from running out.
absl::Status HostCapture::AwaitWindow() {
  for (Schedule::State state = context_.schedule.Get();;
       state = context_.schedule.Await(state, prober_.next_probe_ns())) {
    if (state.is_abandoned) return Interrupted();
    if (state.window.start_ns != 0) return absl::OkStatus();
    if (state.peer_round != peer_round_) {
      prober_.TryReference(state);
      peer_round_ = state.peer_round;
    } else if (context_.time.NowNs() >= prober_.next_probe_ns()) {
      prober_.Probe(state);
    }
  }
}

// A host that is reached late still gets the common window, and its daemon reports what it missed.
absl::Status HostCapture::Start() {
  TimeSource& time = context_.time;
  const int64_t deadline_ns = time.NowNs() + absl::ToInt64Nanoseconds(context_.plan.timeout);
  const Schedule::State state = context_.schedule.Get();
  const CommonWindow& window = state.window;
  const bool lacks_past = state.history_until_ns != 0 && history_since_ns_ == 0;
  const v1::HostClock clock = prober_.Fit(window);
  v1::StartRequest request;
  request.set_capture_id(capture_id_);
  request.set_start_ns(ToHostNs(clock, lacks_past ? state.history_until_ns : window.start_ns));
  if (window.stop_ns != 0) request.set_stop_ns(ToHostNs(clock, window.stop_ns));
  absl::Status status;
  while (absl::IsUnavailable(status = link_->Start(request, context_.ShortTimeout()))) {
    if (context_.schedule.Get().is_abandoned) return Interrupted();
    if (time.NowNs() >= deadline_ns) break;
    time.SleepFor(kStartRetryPause);
  }
  RETURN_IF_ERROR(status);
  sent_stop_ns_ = window.stop_ns;
  sent_host_stop_ns_ = request.stop_ns();

  const absl::MutexLock lock(&mutex_);
  v1::Host host = host_;
  host.mutable_stream()->set_file(SessionFolder::StreamName(index_));
  host.mutable_stream()->set_capture_id(capture_id_);
  host.mutable_stream()->set_via(context_.plan.via);
  if (context_.plan.summary_kept != 0 && link_->IsDaemon()) {
    v1::SummaryOptions& summary = *host.mutable_stream()->mutable_summary();
    summary.set_max_kept(context_.plan.summary_kept);
    if (state.history_until_ns != 0) {
      summary.set_history_until_ns(ToHostNs(clock, state.history_until_ns));
    }
  }
  const bool can_resume = context_.plan.outlives_client && link_->IsDaemon();
  download_ =
      std::make_unique<Download>(*link_, time, context_.folder, std::move(host), can_resume);
  stage_ = Stage::kRecording;
  return absl::OkStatus();
}

// Reading blocks, so it gets a thread of its own while this one makes the short calls.
void HostCapture::Record(Download& download) {
  const Schedule& schedule = context_.schedule;
  TimeSource& time = context_.time;
  std::thread reader = time.StartThread([&] {
    download.Run({.timeout = context_.plan.timeout,
                  .is_window_open = [&] { return !schedule.Get().IsWindowOver(time.NowNs()); },
                  .is_abandoned = [&] { return schedule.Get().is_abandoned; }});
  });
  FollowSchedule(download);
  time.Join(reader);
}

// Returns once the download has ended and the host needs to be told nothing more.
void HostCapture::FollowSchedule(Download& download) {
  TimeSource& time = context_.time;
  bool has_probed_last = false;
  for (Schedule::State state = context_.schedule.Get(); !state.is_abandoned;) {
    // This is read first: once the download is over, its error and its last report are final.
    const bool is_download_over = download.is_over();
    // While the download cannot reach the host, other calls would only wait out their timeouts.
    const bool is_reachable = !absl::IsUnavailable(download.error());
    // If the download ended because this disk is full, the daemon goes on recording for `fetch`.
    // It must then still be told when to stop.
    const bool is_recording = !state.IsWindowOver(time.NowNs()) &&
                              !download.LastReport().finished() &&
                              (!is_download_over || download.has_disk_error());

    if (is_reachable && state.window.stop_ns != sent_stop_ns_) SendStop(state.window);

    // An XLA server is probed with empty profiles, which it refuses while the real one runs.
    if (is_reachable && (link_->IsDaemon() || is_download_over) && !has_probed_last) {
      if (!is_recording) {
        prober_.ProbeLast(state);
        has_probed_last = true;
      } else if (time.NowNs() >= prober_.next_probe_ns()) {
        prober_.Probe(state);
        CorrectStop(context_.schedule.Get().window);
      }
    }

    if (is_download_over && !is_recording) return;
    if (is_reachable && !is_download_over) download.Acknowledge(context_.ShortTimeout());

    const bool may_end_soon = !is_recording || context_.plan.options.only_samples();
    int64_t wake_ns = time.NowNs() + (may_end_soon ? kDrainingPollNs : kRecordingPollNs);
    if (is_recording && state.window.stop_ns != 0) {
      wake_ns = std::min(wake_ns, state.window.stop_ns);
    }
    state = context_.schedule.Await(state, wake_ns);
  }
}

int64_t HostCapture::HostStopNs(const CommonWindow& window) const {
  return ToHostNs(prober_.Fit(window), window.stop_ns);
}

// If the host cannot be reached, the end does not count as sent, and the caller will try again.
void HostCapture::SendStop(const CommonWindow& window) {
  v1::StopRequest request;
  request.set_capture_id(capture_id_);
  request.set_stop_ns(HostStopNs(window));
  if (absl::IsUnavailable(link_->Stop(request, context_.ShortTimeout()))) return;
  sent_stop_ns_ = window.stop_ns;
  sent_host_stop_ns_ = request.stop_ns();
}

// The host was told the window's end by an early fit of its clock, which knew little of the drift.
// Each probe improves the fit, so the end is sent again, provided that it can arrive in time.
void HostCapture::CorrectStop(const CommonWindow& window) {
  if (window.stop_ns == 0) return;
  const int64_t left_ns = window.stop_ns - context_.time.NowNs();
  if (left_ns < kRecordingPollNs + context_.clock.RoundTripNs(index_)) return;
  if (std::abs(HostStopNs(window) - sent_host_stop_ns_) >= kMinStopCorrectionNs) SendStop(window);
}

Download* HostCapture::download() const {
  const absl::MutexLock lock(&mutex_);
  return download_.get();
}

v1::PeerEndpoint HostCapture::peer() const {
  const absl::MutexLock lock(&mutex_);
  return peer_;
}

HostProgress HostCapture::Progress() const {
  const absl::MutexLock lock(&mutex_);
  if (download_ != nullptr) return download_->Progress();
  return {.name = host_.name(),
          .processes = static_cast<uint64_t>(host_.processes_size()),
          .is_done = stage_ == Stage::kDone,
          .error = host_.status() == kFailed ? host_.reason() : ""};
}

HostStepStatus HostCapture::StepStatus() const {
  const absl::MutexLock lock(&mutex_);
  const v1::CaptureReport report =
      download_ != nullptr ? download_->LastReport() : v1::CaptureReport();
  return {.stepping = {report.stepping_processes().begin(), report.stepping_processes().end()},
          .finished = {report.finished_processes().begin(), report.finished_processes().end()},
          .usual_step_ns = usual_step_ns_,
          .is_done = stage_ == Stage::kDone || (download_ != nullptr && download_->is_over())};
}

v1::Host HostCapture::Outcome() const {
  const v1::HostClock clock = prober_.Fit(context_.schedule.Get().window);
  const std::string peer_error = prober_.peer_error();
  const absl::MutexLock lock(&mutex_);
  v1::Host host = download_ != nullptr ? download_->Outcome() : host_;
  *host.mutable_clock() = clock;
  if (download_ == nullptr) {
    if (host.status() != kFailed) Degrade(host, kFailed, "the client ended before it started");
    return host;
  }
  if (!peer_error.empty() && !context_.clock.HasPeerTrips(index_)) {
    AddNote(host, "its clock was probed from the client: " + peer_error);
  }
  return host;
}

void HostCapture::Release() {
  if (download() == nullptr) return Discard();
  if (download()->LastReport().is_summary()) return;  // Detail may still be wanted.
  download()->ReleaseIfComplete(context_.ShortTimeout());
}

void HostCapture::Discard() {
  if (capture_id_.empty()) return;
  v1::ReleaseRequest request;
  request.set_capture_id(capture_id_);
  link_->Release(request, absl::Seconds(1)).IgnoreError();  // If it fails, the lease runs out.
}

}  // namespace planetrace
