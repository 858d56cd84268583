#include "tests/fleet/simulated_capture.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "server/capture/capture_options.h"
#include "server/capture/host_outcome.h"

namespace planetrace::fleet {
namespace {

// A window's edges differ between hosts by the errors of the client's clock fits, and the client
// corrects the end as it learns more. No frame is cut for so little.
constexpr int64_t kSlackNs = 20 * kNsPerMs;
constexpr int64_t kBriefNs = 11 * kNsPerMs;

const MachineClock machine;

}  // namespace

absl::StatusOr<std::shared_ptr<SimulatedCapture>> SimulatedCapture::Create(
    const HostContext& host, const v1::PrepareRequest& request, const ProcessFilter& filter) {
  std::shared_ptr<SimulatedCapture> capture(new SimulatedCapture(host, request));
  const auto budget = std::make_shared<SpoolBudget>();
  budget->max_bytes = UINT64_MAX;
  RETURN_IF_ERROR(capture->OpenSpool(budget));

  const absl::MutexLock lock(&capture->mutex_);
  v1::Host& described = *capture->report_.mutable_host();
  described.set_name(host.name);
  described.set_version(PLANETRACE_VERSION);
  described.set_status(kComplete);
  if (request.history_ns() > host.record.history_ns) {
    AddNote(described, "its history reaches back only " +
                           FormatNanoseconds(static_cast<double>(host.record.history_ns)));
  }
  for (const ProcessRecord& record : host.record.processes) {
    const v1::Process& process = record.process;
    if (!filter.Matches(process, process.pid()) ||
        (process.has_exit() && process.exit().time_ns() < kPresentNs - request.history_ns())) {
      continue;
    }
    capture->processes_.push_back(&record);
    *described.add_processes() = process;
    for (const StoredFrame& frame : record.future) {
      if (capture->records_on()) capture->waiting_.push_back(&frame);
    }
  }
  absl::c_sort(capture->waiting_, [](const StoredFrame* a, const StoredFrame* b) {
    return a->header().end_ns() > b->header().end_ns();
  });
  if (capture->is_brief()) {
    const int64_t now_ns = capture->NowNs();
    capture->Open(now_ns, {now_ns, now_ns + kBriefNs});
  }
  return capture;
}

SimulatedCapture::SimulatedCapture(const HostContext& host, const v1::PrepareRequest& request)
    : SpooledCapture(host.spool_folder, RandomId(), std::nullopt, machine),
      host_(host),
      request_(request) {}

bool SimulatedCapture::records_on() const { return !is_brief() && !IsAllPast(request_); }

// The arguments are on the host's clock.
void SimulatedCapture::Open(int64_t present_ns, Window window) {
  shift_ns_ = present_ns - kPresentNs;
  report_.set_start_ns(window.start_ns);
  window_.start_ns = request_.history_ns() == 0 ? kPresentNs : window.start_ns - *shift_ns_;
  if (window.stop_ns != kNeverNs) {
    report_.set_stop_ns(window.stop_ns);
    window_.stop_ns = IsAllPast(request_) ? kPresentNs : window.stop_ns - *shift_ns_;
  }
  for (v1::Process& process : *report_.mutable_host()->mutable_processes()) {
    ShiftExit(process, *shift_ns_);
  }
}

absl::Status SimulatedCapture::Start(int64_t start_ns, int64_t stop_ns) {
  const absl::MutexLock lock(&mutex_);
  if (shift_ns_) return absl::OkStatus();
  if (start_ns == 0) start_ns = NowNs();
  const int64_t present_ns =
      request_.history_ns() == 0 ? start_ns : stop_ns - request_.duration_ns();
  const HostClock& clock = host_.clock;
  Open(clock.At(host_.presents->Of(session_id(), clock.TrueTimeOf(present_ns))),
       {start_ns, stop_ns == 0 ? kNeverNs : stop_ns});
  return absl::OkStatus();
}

void SimulatedCapture::Stop(int64_t stop_ns) {
  const absl::MutexLock lock(&mutex_);
  const int64_t now_ns = NowNs();
  if (!shift_ns_ || now_ns - *shift_ns_ > window_.stop_ns) return;
  stop_ns = std::max(stop_ns, now_ns);
  report_.set_stop_ns(stop_ns);
  stop_ns -= *shift_ns_;
  if (std::abs(stop_ns - window_.stop_ns) > kSlackNs) window_.stop_ns = stop_ns;
}

int64_t SimulatedCapture::RecordedNs() const {
  const absl::MutexLock lock(&mutex_);
  if (!shift_ns_ || !records_on()) return 0;
  return std::max<int64_t>(std::min(NowNs() - *shift_ns_, window_.stop_ns) - kPresentNs, 0);
}

v1::CaptureReport SimulatedCapture::Report() {
  const int64_t until_ns = kPresentNs + RecordedNs();
  const absl::MutexLock lock(&mutex_);
  v1::CaptureReport report = report_;
  report.set_spool_bytes(spool().size());
  if (request_.steps() == 0 || !shift_ns_) return report;
  for (const ProcessRecord* record : processes_) {
    const uint32_t id = record->process.id();
    if (!record->process.has_exit()) report.add_stepping_processes(id);
    if (record->process.has_exit() || report.finished()) report.add_finished_processes(id);
    (*report.mutable_ended_steps())[id] = static_cast<uint32_t>(
        absl::c_upper_bound(record->step_ends_ns, until_ns) - record->step_ends_ns.begin());
  }
  return report;
}

absl::Status SimulatedCapture::Spool(const StoredFrame& frame, Window window, int64_t shift_ns) {
  const v1::FrameHeader& header = frame.header();
  if (header.rows() == 0 || !window.Overlaps({header.start_ns(), header.end_ns()}) ||
      (frame.samples() != 0 && request_.options().no_samples())) {
    return absl::OkStatus();
  }
  if (header.start_ns() < window.start_ns - kSlackNs) {
    ASSIGN_OR_RETURN(const StoredFrame cut, frame.CutTo(window));
    return Spool(cut, window, shift_ns);
  }
  due_ += frame.Shifted(shift_ns);
  counts_[header.process_id()].events += header.events();
  counts_[header.process_id()].samples += frame.samples();
  return absl::OkStatus();
}

absl::Status SimulatedCapture::SpoolPast(Window window, int64_t shift_ns) {
  const auto spool_all = [&](const std::vector<StoredFrame>& frames) {
    for (const StoredFrame& frame : frames) RETURN_IF_ERROR(Spool(frame, window, shift_ns));
    return absl::OkStatus();
  };
  for (const ProcessRecord* record : processes_) {
    if (is_brief()) RETURN_IF_ERROR(spool_all(record->stacks));
    if (request_.history_ns() != 0) RETURN_IF_ERROR(spool_all(record->past));
    if (IsAllPast(request_)) RETURN_IF_ERROR(spool_all(record->open));
  }
  return absl::OkStatus();
}

absl::Status SimulatedCapture::SpoolFuture(Window window, int64_t shift_ns) {
  const int64_t until_ns = std::min(NowNs() - shift_ns, window.stop_ns);
  for (; !waiting_.empty() && waiting_.back()->header().end_ns() <= until_ns; waiting_.pop_back()) {
    RETURN_IF_ERROR(Spool(*waiting_.back(), window, shift_ns));
  }
  // Frames are cut as soon as the stop is known, while the client has nothing to do but wait.
  if (std::exchange(tail_stop_ns_, window.stop_ns) == window.stop_ns) return absl::OkStatus();
  tail_.clear();
  for (const StoredFrame* frame : waiting_) {
    const v1::FrameHeader& header = frame->header();
    if (header.start_ns() > window.stop_ns || header.end_ns() <= window.stop_ns) continue;
    ASSIGN_OR_RETURN(tail_.emplace_back(), frame->CutTo(window));
  }
  return absl::OkStatus();
}

void SimulatedCapture::Advance() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (!shift_ns_ || report_.finished()) return;
  const int64_t shift_ns = *shift_ns_;
  const Window window = window_;
  const bool is_over = NowNs() - shift_ns > window.stop_ns;
  lock.Release();

  absl::Status status;
  if (!std::exchange(has_spooled_past_, true)) status = SpoolPast(window, shift_ns);
  status.Update(SpoolFuture(window, shift_ns));
  if (is_over) {
    for (const StoredFrame& frame : tail_) status.Update(Spool(frame, window, shift_ns));
  }
  if (!due_.empty()) {
    status.Update(spool().Append(std::exchange(due_, {})));
    const absl::MutexLock counting(&mutex_);
    for (v1::Process& process : *report_.mutable_host()->mutable_processes()) {
      process.set_events(counts_[process.id()].events);
      process.set_samples(counts_[process.id()].samples);
    }
  }
  if (is_over || !status.ok()) Finish(status);
}

void SimulatedCapture::Finish(const absl::Status& status) {
  tail_.clear();
  {
    const absl::MutexLock lock(&mutex_);
    v1::Host& host = *report_.mutable_host();
    if (!status.ok()) Degrade(host, kPartial, status.message());
    if (window_.stop_ns > kPresentNs + host_.record.future_ns + kSlackNs) {
      Degrade(host, kPartial, "the simulated job ended before the window did: raise --future");
    }
    const auto is_running = [](const ProcessRecord& one) { return !one.process.has_exit(); };
    DescribeHostOutcome(absl::c_count_if(host_.record.processes, is_running), host);
    report_.set_finished(true);
  }
  spool().Close();
}

}  // namespace planetrace::fleet
