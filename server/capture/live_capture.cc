#include "server/capture/live_capture.h"

#include "absl/time/clock.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/xplane/frame.h"
#include "server/recording/calibration.h"

namespace planetrace {
namespace {

using Stage = ProcessRecording::Stage;

constexpr absl::Duration kDefaultAttachTimeout = absl::Seconds(20);
constexpr absl::Duration kLongestAttachTimeout = absl::Minutes(10);
constexpr absl::Duration kDefaultLease = absl::Seconds(30);
constexpr absl::Duration kStartPatience = absl::Milliseconds(1500);
constexpr absl::Duration kSupervisorPause = absl::Milliseconds(5);
constexpr int64_t kReconsiderPs = 100 * kPsPerMs;
constexpr int64_t kSaveReportPs = 1000 * kPsPerMs;

absl::Duration DurationOr(int64_t ns, absl::Duration fallback) {
  return ns > 0 ? absl::Nanoseconds(ns) : fallback;
}

}  // namespace

absl::StatusOr<std::shared_ptr<LiveCapture>> LiveCapture::Create(Setup setup) {
  const uint64_t bytes = setup.request.options().buffer_bytes();
  if (bytes != 0 && (bytes < abi::kMinBufferBytes || bytes > abi::kMaxBufferBytes)) {
    return absl::InvalidArgumentError(absl::StrCat("the buffer size must be from ",
                                                   FormatBytes(abi::kMinBufferBytes), " to ",
                                                   FormatBytes(abi::kMaxBufferBytes)));
  }
  std::shared_ptr<LiveCapture> capture(new LiveCapture(setup));
  RETURN_IF_ERROR(capture->OpenSpool(setup.spool_budget));
  capture->plan_.spool = &capture->spool();
  if (!setup.request.options().no_counters()) capture->StartCounters();
  capture->supervisor_ = std::thread(&LiveCapture::Supervise, capture.get());
  return capture;
}

LiveCapture::LiveCapture(Setup& setup)
    : SpooledCapture(setup.options.spool_dir, RandomId(), setup.caller.only_uid),
      options_(setup.options),
      request_(setup.request),
      filter_(std::move(setup.filter)),
      on_finish_(std::move(setup.on_finish)),
      plan_{
          setup.serial, request_.options(),
          std::min(DurationOr(request_.timeout_ns(), kDefaultAttachTimeout), kLongestAttachTimeout),
          CalibrateClock(*options_.clock, BestClockKind()), folder()},
      sign_(options_.runtime_dir),
      budget_(options_.buffer_budget_bytes) {
  host_.set_name(options_.host_name);
  host_.set_version(PLANETRACE_VERSION);
  host_.set_status(kComplete);
}

LiveCapture::~LiveCapture() {
  Interrupt("");
  if (supervisor_.joinable()) supervisor_.join();
}

bool LiveCapture::Add(const std::shared_ptr<Agent>& agent, uint64_t fair_bytes, bool is_latecomer) {
  if (is_closing()) return false;
  if (agents_seen_.contains(agent->id())) return true;
  if (!filter_.Matches(*agent)) {
    if (filter_.MaySee(*agent) && candidates_.emplace(agent->id(), agent).second) ++filtered_out_;
    return false;
  }
  if (agents_seen_.size() == kMaxProcesses) {
    Degrade(
        host_, kPartial,
        absl::StrCat("processes after the first ", kMaxProcesses, " are left out: filter them"));
    return false;
  }
  agents_seen_.insert(agent->id());
  const uint64_t asked_bytes = request_.options().buffer_bytes();
  const uint32_t bytes = budget_.Take(asked_bytes != 0 ? asked_bytes : fair_bytes);
  recordings_.push_back(std::make_unique<ProcessRecording>(plan_, agent, bytes, is_latecomer));
  return true;
}

void LiveCapture::AddAll(const std::vector<std::shared_ptr<Agent>>& agents) {
  const auto wanted = std::count_if(agents.begin(), agents.end(),
                                    [this](const auto& agent) { return filter_.Matches(*agent); });
  const absl::MutexLock lock(&mutex_);
  const uint64_t fair_bytes = budget_.FirstShare(wanted);
  for (const auto& agent : agents) Add(agent, fair_bytes, false);
}

bool LiveCapture::AddLatecomer(const std::shared_ptr<Agent>& agent) {
  const absl::MutexLock lock(&mutex_);
  return Add(agent, budget_.LateShare(recordings_.size()), true);
}

void LiveCapture::ReconsiderFilteredOut() {
  const absl::MutexLock lock(&mutex_);
  for (auto at = candidates_.begin(); at != candidates_.end();) {
    const std::shared_ptr<Agent> agent = at->second;
    const bool is_settled = Add(agent, budget_.LateShare(recordings_.size()), true) ||
                            agent->departure() != Agent::Departure::kNone;
    at = is_settled ? candidates_.erase(at) : std::next(at);
  }
}

bool LiveCapture::AnyIsAt(Stage stage) const {
  const absl::MutexLock lock(&mutex_);
  return std::any_of(recordings_.begin(), recordings_.end(), [stage](const auto& recording) {
    return recording->stage() == stage && !recording->agent().IsStoppedBySignal();
  });
}

void LiveCapture::AwaitNoneAt(Stage stage, absl::Duration patience) {
  const int64_t deadline_ns = NowNs() + absl::ToInt64Nanoseconds(patience);
  while (AnyIsAt(stage) && NowNs() < deadline_ns && !is_closing()) {
    RenewLease();
    absl::SleepFor(absl::Milliseconds(2));
  }
}

void LiveCapture::AwaitPrepared() {
  // An agent answers at the timeout even if a tracer is still attaching.
  AwaitNoneAt(Stage::kPreparing, plan_.attach_timeout + absl::Milliseconds(200));
}

absl::Status LiveCapture::Start(int64_t start_ns, int64_t stop_ns) {
  {
    const absl::MutexLock lock(&mutex_);
    if (plan_.start_ps == kNeverPs) {
      if (is_closing()) {
        return absl::FailedPreconditionError(
            absl::StrCat("the capture ended before it was started: ", host_.reason()));
      }
      const int64_t start_ps = start_ns == 0 ? plan_.clock.NowPs() : plan_.clock.PsOfNs(start_ns);
      if (stop_ns != 0) plan_.stop_ps = std::max(start_ps, plan_.clock.PsOfNs(stop_ns));
      plan_.start_ps = start_ps;
    }
  }
  if (plan_.clock.NowPs() + kStartLeadPs >= plan_.start_ps) {
    AwaitNoneAt(Stage::kPrepared, kStartPatience);
  }
  return absl::OkStatus();
}

void LiveCapture::Stop(int64_t stop_ns) {
  const absl::MutexLock lock(&mutex_);
  // Events up to now may have been delivered, and after the stop agents no longer record.
  if (!is_closing()) plan_.stop_ps = std::max(plan_.clock.NowPs(), plan_.clock.PsOfNs(stop_ns));
}

void LiveCapture::Interrupt(absl::string_view reason) {
  const absl::MutexLock lock(&mutex_);
  if (is_closing()) return;
  if (!reason.empty()) Degrade(host_, kPartial, reason);
  plan_.stop_ps = plan_.clock.NowPs();
}

bool LiveCapture::AwaitFinish(absl::Duration patience) const {
  return finished_.WaitForNotificationWithTimeout(patience);
}

void LiveCapture::Discard() {
  Interrupt("");
  finished_.WaitForNotification();
  SpooledCapture::Discard();
}

std::string LiveCapture::Occupancy() const {
  const Window window = plan_.window();
  const int64_t left_ns =
      window.stop_ps == kNeverPs
          ? request_.duration_ns()
          : std::max<int64_t>(window.stop_ps - plan_.clock.NowPs(), 1000) / 1000;
  const std::string who = absl::StrCat(request_.owner().empty() ? "someone" : request_.owner(),
                                       " is capturing ", options_.host_name);
  if (left_ns <= 0) return who + " until they stop";
  const absl::Time end = absl::Now() + absl::Nanoseconds(left_ns);
  return absl::StrCat(who, " until ", absl::FormatTime("%H:%M:%S UTC", end, absl::UTCTimeZone()),
                      " (", FormatNanoseconds(static_cast<double>(left_ns)), " from now)");
}

v1::CaptureReport LiveCapture::BuildReport(bool is_final) const {
  v1::CaptureReport report;
  v1::Host& host = *report.mutable_host();
  const absl::MutexLock lock(&mutex_);
  host = host_;
  host.mutable_processes()->Add(retired_.begin(), retired_.end());
  for (const auto& recording : recordings_) *host.add_processes() = recording->Report();
  std::sort(host.mutable_processes()->pointer_begin(), host.mutable_processes()->pointer_end(),
            [](const v1::Process* a, const v1::Process* b) { return a->id() < b->id(); });
  if (is_final) DescribeOutcome(filtered_out_, host);
  report.set_finished(is_final);
  report.set_spool_bytes(plan_.spool->size());
  const Window window = plan_.window();
  if (window.start_ps != kNeverPs)
    report.set_start_ns(plan_.clock.anchor_ns + window.start_ps / 1000);
  if (window.stop_ps != kNeverPs) report.set_stop_ns(plan_.clock.anchor_ns + window.stop_ps / 1000);
  return report;
}

v1::CaptureReport LiveCapture::Report() { return BuildReport(is_finished()); }

// True once the window has closed and every process is done.
bool LiveCapture::RetireFinished() {
  const absl::MutexLock lock(&mutex_);
  std::erase_if(recordings_, [this](const auto& recording) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (recording->stage() != Stage::kFinished) return false;
    retired_.push_back(recording->Report());
    budget_.GiveBack(recording->buffer_bytes());
    return true;
  });
  return is_closing() && recordings_.empty();
}

void LiveCapture::StartCounters() {
  plan_.counters = std::make_unique<CounterSampler>(
      plan_.clock, CounterSourcesUnder("/"), [this](const Chunk& chunk, uint32_t process_id) {
        // Samples are the daemon's own, so they are not among the events that a job wrote.
        const absl::StatusOr<std::string> frame = EncodeFrame(chunk, process_id, /*events=*/0);
        const absl::Status stored = frame.ok() ? spool().Append(*frame) : frame.status();
        if (stored.ok()) return;
        const absl::MutexLock lock(&mutex_);
        AddNote(host_, "some counter samples were lost: " + MessageOf(stored));
      });
}

void LiveCapture::UpdateCounters() {
  std::vector<SampledProcess> processes;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& recording : recordings_) {
      processes.push_back({recording->agent().id(), recording->agent().host_pid()});
    }
  }
  plan_.counters->Update(plan_.window(), std::move(processes));
}

void LiveCapture::FinishCounters() {
  const std::vector<std::string> notes = plan_.counters->Finish(plan_.window());
  const absl::MutexLock lock(&mutex_);
  for (const std::string& note : notes) AddNote(host_, note);
}

void LiveCapture::Supervise() {
  const absl::Duration lease = DurationOr(request_.lease_ns(), kDefaultLease);
  int64_t next_reconsider_ps = 0;
  for (int64_t next_save_ps = 0; !RetireFinished(); absl::SleepFor(kSupervisorPause)) {
    if (TimeUnused() > lease) {
      Interrupt(absl::StrCat("the capture ended early, because its client was gone for ",
                             absl::FormatDuration(lease)));
    }
    if (plan_.counters != nullptr) UpdateCounters();
    if (plan_.clock.NowPs() >= next_reconsider_ps) {
      ReconsiderFilteredOut();
      next_reconsider_ps = plan_.clock.NowPs() + kReconsiderPs;
    }
    if (plan_.clock.NowPs() < next_save_ps) continue;
    sign_->Renew();
    SaveReport(BuildReport(false));
    next_save_ps = plan_.clock.NowPs() + kSaveReportPs;
  }
  sign_.reset();
  {
    const absl::MutexLock lock(&mutex_);
    candidates_.clear();  // Each holds a socket open.
  }
  if (plan_.counters != nullptr) FinishCounters();
  const v1::CaptureReport report = BuildReport(true);
  SaveReport(report);
  on_finish_(report);
  finished_.Notify();
  spool().Close();
}

}  // namespace planetrace
