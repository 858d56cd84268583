#include "client/capture/host_capture.h"

#include <algorithm>

#include "client/capture/host_recording.h"
#include "client/session/manifest.h"
#include "proto/base/contract.h"
#include "proto/base/outcome.h"
#include "proto/base/process_choice.h"
#include "proto/base/status.h"
#include "proto/clock/common_clock.h"

namespace planetrace {
namespace {

constexpr absl::Duration kCallRetryPause = absl::Milliseconds(100);

absl::Status Interrupted() { return absl::CancelledError("interrupted before the window opened"); }

}  // namespace

HostCapture::HostCapture(CaptureContext& context, size_t index, LinkedHost host)
    : context_(context),
      state_(context.schedule.state()),
      index_(index),
      link_(std::move(host.link)),
      address_(host.target.address),
      keeps_name_(!host.target.name.empty()),
      prober_(context, index, *link_),
      liveness_(*link_),
      wake_(context.loop) {
  ++context.counts.At(stage_);
  const auto silent = context.plan.silent_hosts.find(address_);
  if (silent != context.plan.silent_hosts.end()) {
    liveness_.Note(absl::UnavailableError(silent->second));
  }
  context.schedule.Subscribe(wake_);
  host_.set_name(FallbackName(host.target));
  host_.set_address(host.target.address);
}

Task<> HostCapture::Run() {
  absl::Status status = co_await Prepare();
  if (status.ok()) status = co_await AwaitWindow();
  if (status.ok()) status = co_await Record();
  if (!status.ok()) {
    // If the capture has ended without it, the cause is its silence and not the cancelled call.
    Fail(state_.is_abandoned && liveness_.is_silent() ? liveness_.silence() : status);
  }
  Enter(Stage::kDone);
}

void HostCapture::Enter(Stage stage) {
  --context_.counts.At(std::exchange(stage_, stage));
  ++context_.counts.At(stage);
}

// Other calls on the link, such as a poll of `watch`, are left alone where that is possible.
void HostCapture::CancelCalls() {
  if (stage_ != Stage::kDone || liveness_.is_pinging()) liveness_.CancelCalls();
}

void HostCapture::Fail(const absl::Status& status) {
  host_.clear_reason();  // What the daemon said while it prepared no longer matters.
  Degrade(host_, kFailed, status.message());
  for (v1::Process& process : *host_.mutable_processes()) {
    Degrade(process, kFailed, "its host did not start");
  }
}

// A daemon's refusal, such as for a user who has too many captures running, is worded for the user
// and becomes the host's reason as it is.
Task<absl::Status> HostCapture::Prepare() {
  const ClusterPlan& plan = context_.plan;
  const auto lost = plan.lost_hosts.find(address_);
  if (lost != plan.lost_hosts.end()) co_return absl::UnavailableError(lost->second);
  const absl::Duration timeout = plan.prepare_timeout + kPrepareAllowance;
  auto response = co_await link_->Prepare(context_.prepare, timeout);
  if (plan.last && plan.is_history_optional && absl::IsFailedPrecondition(response.status())) {
    v1::PrepareRequest from_now_on = context_.prepare;
    from_now_on.clear_history_ns();
    response = co_await link_->Prepare(from_now_on, timeout);
  }
  is_duplicate_ = absl::IsAlreadyExists(response.status());
  CO_RETURN_IF_ERROR(response.status());
  liveness_.NoteAnswer();
  CO_RETURN_IF_ERROR(TakePrepared(*response));
  if (plan.steps != 0 && !plan.least_duration && !plan.duration) co_await AskForStepTimes();
  if (!is_look()) CO_RETURN_IF_ERROR(co_await prober_.Begin(capture_id_));
  liveness_.NoteAnswer();
  prepared_ns_ = context_.loop.NowNs();
  Enter(Stage::kPrepared);
  co_return absl::OkStatus();
}

absl::Status HostCapture::TakePrepared(const v1::PrepareResponse& response) {
  const ClusterPlan& plan = context_.plan;
  capture_id_ = response.capture_id();
  const v1::Host dialled = std::exchange(host_, response.host());
  if (host_.name().empty() || keeps_name_) host_.set_name(dialled.name());
  host_.set_address(dialled.address());
  host_.clear_stream();  // It names a file on this disk, which a daemon must not choose.
  peer_ = response.peer();
  if (plan.last && (response.has_history_reach_ns() || !plan.is_history_optional)) {
    if (!response.has_history_reach_ns()) {
      return absl::UnimplementedError(link_->IsDaemon()
                                          ? "its daemon is too old to keep a history: upgrade it, "
                                            "and start it with --history 5min"
                                          : "it is no planetrace daemon, and so has no history");
    }
    has_history_ = true;
    context_.schedule.NoteHistory(
        context_.loop.NowNs() -
        std::clamp<int64_t>(response.history_reach_ns(), 0, 2 * context_.prepare.history_ns()));
  }
  if (plan.steps != 0 && !plan.least_duration && response.steps() == 0) {
    return absl::UnimplementedError(
        link_->IsDaemon()
            ? "its daemon is too old for --steps: upgrade it, or capture with -d alone"
            : "it is no planetrace daemon, which --steps needs: capture with -d alone");
  }
  return absl::OkStatus();
}

// A history knows each job's pace, and so how long a step is worth waiting for. Without one, or if
// this call fails, the wait goes by what the capture itself sees.
Task<> HostCapture::AskForStepTimes() {
  v1::ListProcessesRequest request;
  request.set_protocol_version(ProtocolVersionFor(context_.plan.filter));
  *request.mutable_filter() = context_.plan.filter;
  request.set_progress(true);
  const auto response = co_await link_->ListProcesses(request, context_.ShortTimeout());
  if (!response.ok()) co_return;
  for (const v1::Progress& progress : response->history().progress()) {
    usual_step_ns_[progress.process_id()] = std::clamp<int64_t>(
        std::max(progress.usual_step_ns(), progress.last_step().duration_ns()), 0, kDayNs);
  }
}

// The probes go on during the wait, since they also keep the daemon's lease from running out.
Task<absl::Status> HostCapture::AwaitWindow() {
  while (!state_.is_abandoned) {
    if (state_.window.start_ns != 0) co_return absl::OkStatus();
    if (!prober_.has_joined_peer_round()) {
      co_await prober_.JoinPeerRound();
    } else if (context_.loop.NowNs() >= prober_.next_probe_ns()) {
      co_await prober_.Probe();
    } else {
      co_await wake_.Wait(prober_.next_probe_ns());
    }
  }
  co_return Interrupted();
}

Task<absl::Status> HostCapture::Record() {
  const int64_t stop_ns = state_.window.stop_ns;
  const v1::StartRequest request = PlanStart();
  CO_RETURN_IF_ERROR(co_await Start(request));
  ++context_.counts.started;
  if (!host_.processes().empty()) ++context_.counts.with_processes;
  CreateDownload();
  Enter(Stage::kRecording);
  HostRecording recording(context_, *link_, prober_, *download_, wake_, request, stop_ns);
  co_await recording.Run();
  co_return absl::OkStatus();
}

// A host that is reached late still gets the common window, and its daemon reports what it missed.
Task<absl::Status> HostCapture::Start(const v1::StartRequest& request) {
  const int64_t deadline_ns = context_.loop.NsAfter(context_.plan.timeout);
  while (true) {
    const absl::Status status = co_await link_->Start(request, context_.ShortTimeout());
    if (!absl::IsUnavailable(status)) co_return status;
    if (state_.is_abandoned) co_return Interrupted();
    if (context_.loop.NowNs() >= deadline_ns) co_return status;
    co_await Sleep(kCallRetryPause);
  }
}

v1::StartRequest HostCapture::PlanStart() {
  v1::StartRequest request;
  request.set_capture_id(capture_id_);
  if (is_look()) return request;
  if (has_history_) context_.schedule.ExtendIntoPast(context_.prepare.history_ns());
  const bool lacks_past = state_.history_until_ns != 0 && !has_history_;
  const int64_t start_ns = lacks_past ? state_.history_until_ns : state_.window.start_ns;
  const v1::HostClock clock = prober_.Fit(state_.window);
  request.set_start_ns(ToHostNs(clock, start_ns));
  if (state_.window.stop_ns != 0) request.set_stop_ns(ToHostNs(clock, state_.window.stop_ns));
  return request;
}

void HostCapture::CreateDownload() {
  const ClusterPlan& plan = context_.plan;
  v1::Stream& stream = *host_.mutable_stream();
  stream.set_file(SessionFolder::StreamName(index_));
  stream.set_capture_id(capture_id_);
  stream.set_via(plan.via);
  if (plan.summary_kept != 0 && link_->IsDaemon()) {
    stream.mutable_summary()->set_max_kept(plan.summary_kept);
    if (state_.history_until_ns != 0) {
      stream.mutable_summary()->set_history_until_ns(
          ToHostNs(prober_.Fit(state_.window), state_.history_until_ns));
    }
  }
  Download::Options options{
      .timeout = plan.timeout,
      .can_resume = plan.outlives_client && link_->IsDaemon(),
      .kept_folder = plan.IsKept() ? plan.kept_folder.value_or(context_.folder) : "",
      .must_sync_summary = false,  // ReleaseCaptures does that, after the detail.
      .is_window_open =
          [this] { return !is_look() && !state_.IsWindowOver(context_.loop.NowNs()); },
      .is_abandoned = [this] { return state_.is_abandoned; },
      .changed = &wake_};
  download_ =
      std::make_unique<Download>(*link_, context_.folder, std::move(host_), std::move(options));
}

HostProgress HostCapture::Progress() const {
  if (download_ != nullptr) return download_->Progress();
  return {.name = host_.name(),
          .processes = static_cast<uint64_t>(host_.processes_size()),
          .is_done = stage_ == Stage::kDone,
          .error = host_.status() == kFailed ? host_.reason() : MessageOf(liveness_.silence())};
}

HostStepStatus HostCapture::StepStatus() const {
  const v1::CaptureReport& report =
      download_ != nullptr ? download_->last_report() : v1::CaptureReport::default_instance();
  return {.stepping = {report.stepping_processes().begin(), report.stepping_processes().end()},
          .finished = {report.finished_processes().begin(), report.finished_processes().end()},
          .usual_step_ns = usual_step_ns_,
          .is_done = stage_ == Stage::kDone || (download_ != nullptr && download_->is_over()),
          .ended_steps = {report.ended_steps().begin(), report.ended_steps().end()}};
}

v1::Host HostCapture::Outcome() const {
  v1::Host host = download_ != nullptr ? download_->Outcome() : host_;
  *host.mutable_clock() = prober_.Fit(state_.window);
  if (download_ == nullptr) {
    if (host.status() != kFailed) Degrade(host, kFailed, "the client ended before it started");
    return host;
  }
  if (!prober_.peer_error().empty() && !context_.clock.HasPeerTrips(index_)) {
    AddNote(host, "its clock was probed from the client: " + prober_.peer_error());
  }
  return host;
}

Task<> HostCapture::Release() {
  // Nobody will fetch the rest of a look at stacks that was interrupted.
  if (download_ == nullptr || (is_look() && absl::IsCancelled(download_->error()))) {
    co_await Discard();
  } else if (!download_->last_report().is_summary()) {  // After one, detail may still be wanted.
    co_await download_->ReleaseIfComplete(context_.ShortTimeout());
  }
}

Task<> HostCapture::Discard() {
  if (capture_id_.empty()) co_return;
  v1::ReleaseRequest request;
  request.set_capture_id(capture_id_);
  const absl::Status status = co_await link_->Release(request, absl::Seconds(1));
  status.IgnoreError();  // If it fails, the lease runs out.
}

}  // namespace planetrace
