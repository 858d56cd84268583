#include "tests/fleet/simulated_host.h"

#include "absl/algorithm/container.h"
#include "proto/base/contract.h"
#include "proto/base/history_reason.h"
#include "proto/base/status.h"
#include "proto/base/text.h"

namespace planetrace::fleet {
namespace {

// Each holds a descriptor, and all hosts share one limit. The oldest makes room.
constexpr size_t kMostCaptures = 4;
// In listings, the job's present is the moment at which the fleet got ready.
constexpr char kListingSession[] = "listings";

// A job that runs has made `steps` more since its present, which the record does not hold.
v1::Progress ProgressAt(v1::Progress progress, int64_t shift_ns, int64_t steps) {
  const auto shifted = [](int64_t ns, int64_t by_ns) { return ns == 0 ? 0 : ns + by_ns; };
  progress.set_since_ns(progress.since_ns() + shift_ns);
  progress.set_ended_ns(shifted(progress.ended_ns(), shift_ns));
  for (auto& step : *progress.mutable_slow_steps()) step.set_start_ns(step.start_ns() + shift_ns);
  shift_ns += steps * progress.last_step().duration_ns();
  progress.set_progress_ns(shifted(progress.progress_ns(), shift_ns));
  if (!progress.has_last_step()) return progress;
  progress.set_steps(progress.steps() + steps);
  v1::Progress::Step& last = *progress.mutable_last_step();
  last.set_number(last.number() + steps);
  last.set_start_ns(last.start_ns() + shift_ns);
  return progress;
}

}  // namespace

SimulatedHost::SimulatedHost(HostContext context)
    : context_(std::move(context)), daemon_id_(RandomId()) {
  context_.presents->Of(kListingSession, HostClock::TrueNowNs());
}

absl::StatusOr<v1::ListProcessesResponse> SimulatedHost::ListProcesses(
    const Caller& caller, const v1::ListProcessesRequest& request) {
  ASSIGN_OR_RETURN(const auto filter, ProcessFilter::Create(request.filter(), caller.only_uid));
  v1::ListProcessesResponse response;
  response.set_daemon_id(daemon_id_);
  v1::Host& host = *response.mutable_host();
  host.set_name(context_.name);
  host.set_version(PLANETRACE_VERSION);
  host.set_status(kComplete);
  const int64_t now_ns = context_.clock.NowNs();
  const int64_t present_ns = context_.clock.At(context_.presents->Of(kListingSession, 0));
  if (request.progress() && context_.has_history) response.mutable_history()->set_now_ns(now_ns);
  if (request.diagnose() && context_.has_history) response.add_findings()->set_subject("history");
  for (const ProcessRecord& record : context_.record.processes) {
    if (!filter.Matches(record.process, record.process.pid()) ||
        (record.process.has_exit() && !response.has_history())) {
      continue;
    }
    v1::Process& process = *host.add_processes() = record.process;
    if (!response.has_history()) continue;
    ShiftExit(process, present_ns - kPresentNs);
    if (process.has_exit()) process.mutable_exit()->clear_traceback();
    const int64_t step_ns = record.progress.last_step().duration_ns();
    const bool runs = !record.step_ends_ns.empty() && step_ns > 0;
    *response.mutable_history()->add_progress() = ProgressAt(
        record.progress, present_ns - kPresentNs, runs ? (now_ns - present_ns) / step_ns : 0);
  }
  return response;
}

absl::StatusOr<v1::PrepareResponse> SimulatedHost::Prepare(
    const Caller& caller, const v1::PrepareRequest& request,
    absl::FunctionRef<bool()> /*is_cancelled*/) {
  ASSIGN_OR_RETURN(const auto filter, ProcessFilter::Create(request.filter(), caller.only_uid));
  if (request.history_ns() != 0 && !context_.has_history) {
    return absl::FailedPreconditionError(kNoHistoryReason);
  }
  const absl::MutexLock lock(&mutex_);
  if (absl::c_any_of(captures_,
                     [&](const auto& one) { return one->session_id() == request.session_id(); })) {
    return absl::AlreadyExistsError("this session has reached this daemon by another address");
  }
  ASSIGN_OR_RETURN(const auto capture, SimulatedCapture::Create(context_, request, filter));
  if (captures_.size() == kMostCaptures) {
    captures_.front()->Discard();
    captures_.pop_front();
  }
  captures_.push_back(capture);
  v1::PrepareResponse response;
  response.set_capture_id(capture->id());
  if (request.history_ns() != 0) response.set_history_reach_ns(context_.record.history_ns);
  response.set_steps(request.steps());
  *response.mutable_host() = capture->Report().host();
  return response;
}

std::vector<std::shared_ptr<SimulatedCapture>> SimulatedHost::Captures() {
  const absl::MutexLock lock(&mutex_);
  return {captures_.begin(), captures_.end()};
}

absl::StatusOr<std::shared_ptr<SimulatedCapture>> SimulatedHost::FindOwn(
    const std::string& capture_id) {
  for (const auto& capture : Captures()) {
    if (capture->id() == capture_id) return capture;
  }
  return absl::NotFoundError("the daemon has no such capture");
}

absl::StatusOr<std::shared_ptr<Capture>> SimulatedHost::Find(const Caller& /*caller*/,
                                                             const std::string& capture_id) {
  return FindOwn(capture_id);
}

absl::Status SimulatedHost::Release(const Caller& /*caller*/, const v1::ReleaseRequest& request) {
  ASSIGN_OR_RETURN(const auto capture, FindOwn(request.capture_id()));
  if (request.has_before_offset()) {
    capture->spool().Free(request.before_offset());
    return absl::OkStatus();
  }
  capture->Discard();
  const absl::MutexLock lock(&mutex_);
  std::erase(captures_, capture);
  return absl::OkStatus();
}

std::shared_ptr<Capture> SimulatedHost::FindAny(absl::FunctionRef<bool(const Capture&)> matches) {
  for (const auto& capture : Captures()) {
    if (matches(*capture)) return capture;
  }
  return nullptr;
}

int64_t SimulatedHost::Advance() {
  int64_t recorded_ns = 0;
  for (const auto& capture : Captures()) {
    capture->Advance();
    recorded_ns = std::max(recorded_ns, capture->RecordedNs());
  }
  return recorded_ns;
}

}  // namespace planetrace::fleet
