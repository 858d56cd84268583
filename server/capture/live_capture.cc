#include "server/capture/live_capture.h"

#include "absl/algorithm/container.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/xplane/frame.h"
#include "server/capture/absent_processes.h"
#include "server/capture/capture_options.h"
#include "server/capture/host_outcome.h"

namespace planetrace {
namespace {

constexpr absl::Duration kStartPatience = absl::Milliseconds(1500);
// How often a wait for processes looks whether they are stopped, and so will not answer.
constexpr absl::Duration kStoppedCheckPause = absl::Milliseconds(20);
constexpr int64_t kUpkeepNs = 250 * kNsPerMs;
constexpr int64_t kReconsiderNs = 100 * kNsPerMs;  // At most this often, when many steps come.
constexpr int64_t kLookOutsideNs = 200 * kNsPerMs;
// When a brief capture gives up on an agent that has not begun to record, and reads from outside.
constexpr int64_t kSilentAgentNs = 1000 * kNsPerMs;
constexpr int64_t kSaveReportNs = 1000 * kNsPerMs;
constexpr absl::Duration kLastEventsPause = absl::Milliseconds(5);

void ShiftExit(v1::Exit& exit, int64_t shift_ns) {
  if (exit.time_ns() != 0) exit.set_time_ns(exit.time_ns() + shift_ns);
  if (exit.exception_time_ns() != 0)
    exit.set_exception_time_ns(exit.exception_time_ns() + shift_ns);
}

}  // namespace

absl::StatusOr<std::shared_ptr<LiveCapture>> LiveCapture::Create(const Context& context,
                                                                 const Caller& caller,
                                                                 const v1::PrepareRequest& request,
                                                                 ProcessFilter filter) {
  RETURN_IF_ERROR(CheckOptions(request.options()));
  std::shared_ptr<LiveCapture> capture(
      new LiveCapture(context, caller, request, std::move(filter)));
  RETURN_IF_ERROR(capture->OpenSpool(context.spool_budget));
  if (request.history_ns() != 0) {
    capture->past_ = std::make_unique<PastPart>(
        *context.history, capture->request_, capture->filter_, capture->DaemonNowNs(),
        capture->shift_ns_,
        [&spool = capture->spool()](absl::string_view frame) { return spool.Append(frame); });
  }
  if (capture->records_on()) {
    if (!request.options().no_counters()) capture->StartCounters();
    context.sign.Raise();
  }
  capture->task_ =
      context.recording.scheduler.NewTask([raw = capture.get()] { return raw->Step(); });
  capture->task_->Wake();
  return capture;
}

LiveCapture::LiveCapture(const Context& context, const Caller& caller,
                         const v1::PrepareRequest& request, ProcessFilter filter)
    : SpooledCapture(context.options.spool_dir, RandomId(), caller.only_uid,
                     *context.options.clock),
      context_(context),
      caller_(caller),
      request_(request),
      filter_(std::move(filter)),
      shift_ns_(context.recording.clock.ShiftToWallNs()),
      outside_({.recording = context.recording,
                .read_at_once = context.read_from_outside,
                .caller = caller_,
                .filter = filter_,
                .options = request_.options(),
                .capture = *this,
                .on_finish = [this] { task_->Wake(); }}),
      host_(NewHostReport(context.options.host_name, context.options.pod)) {
  if (is_brief()) {
    window_.start_ns = DaemonNowNs();
    window_.stop_ns = window_.start_ns + absl::ToInt64Nanoseconds(LongestLookOf(request));
  }
}

LiveCapture::~LiveCapture() {
  if (task_ == nullptr) return;
  Interrupt("");
  AwaitFinish();
}

// The time comes from a client, so it is bounded to stay clear of kNeverNs and of overflow.
int64_t LiveCapture::OnDaemonClock(int64_t time_ns) const {
  return std::clamp<int64_t>(time_ns, 0, kNeverNs / 4 * 3) - shift_ns_;
}

Window LiveCapture::OnOwnClock(Window window) const {
  for (int64_t* time_ns : {&window.start_ns, &window.stop_ns}) {
    if (*time_ns != kNeverNs) *time_ns += shift_ns_;
  }
  return window;
}

bool LiveCapture::IsClosing() const { return DaemonNowNs() > window_.stop_ns; }

void LiveCapture::SetWindow(Window window) {
  window_ = window;
  for (const auto& [id, member] : members_) member.recording->Wake();
  outside_.Wake();
  task_->Wake();
}

Window LiveCapture::window() const {
  const absl::MutexLock lock(&mutex_);
  return window_;
}

absl::Status LiveCapture::Take(SharedChunk& chunk) {
  if (counters_ != nullptr) counters_->Notice(chunk.chunk());
  if (request_.steps() != 0) steps_.CountSteps(chunk.process_id(), chunk.chunk());
  const absl::StatusOr<std::string>& frame = chunk.Frame(shift_ns_);
  return frame.ok() ? spool().Append(*frame) : frame.status();
}

void LiveCapture::OnFollowing(uint32_t process_id) {
  past_->Claim(process_id, window());
  task_->Wake();
}

void LiveCapture::OnProgress(Stage stage, v1::Process process) {
  const absl::MutexLock lock(&mutex_);
  Member& member = members_.at(process.id());
  --members_at_stage_[static_cast<size_t>(std::exchange(member.stage, stage))];
  ++members_at_stage_[static_cast<size_t>(stage)];
  if (stage == Stage::kFinished) steps_.NoteFinished(process.id());
  reports_[process.id()] = std::move(process);
  // The step lets go of the recording, which must not be destroyed on its own thread.
  if (stage == Stage::kFinished) task_->Wake();
}

// True if the process is in the capture. `share_bytes` is its share of the buffer budget if it was
// there at the beginning, and empty for a latecomer.
bool LiveCapture::Add(const std::shared_ptr<Recording>& recording,
                      std::optional<uint64_t> share_bytes) {
  const Agent& agent = recording->agent();
  if (IsClosing()) return false;
  if (reports_.contains(agent.id())) return true;
  if (!filter_.Matches(agent)) {
    if (filter_.MaySee(agent) && candidates_.emplace(agent.id(), recording).second) ++filtered_out_;
    return false;
  }
  if (reports_.size() == kMaxProcesses) {
    Degrade(
        host_, kPartial,
        absl::StrCat("processes after the first ", kMaxProcesses, " are left out: filter them"));
    return false;
  }
  reports_[agent.id()] = agent.Describe(request_.options().arguments());
  outside_.HandOverTo(agent);
  if (!request_.options().no_counters() && !is_brief() && agent.host_pid() != 0) {
    if (const std::string lack = agent.WhyCountersAreMissing(); !lack.empty()) {
      AddNote(host_, "some processes have " + lack);
    }
  }
  if (!request_.options().no_samples() && !IsAllPast(request_) &&
      (!agent.has_sampler() || agent.IsStoppedBySignal())) {
    using AgentFault = OutsideMembers::AgentFault;
    outside_.StandInFor(agent, agent.has_sampler() ? AgentFault::kStopped : AgentFault::kTooOld);
    if (is_brief()) return true;
  }
  members_[agent.id()] = {recording};
  ++members_at_stage_[static_cast<size_t>(Stage::kPreparing)];
  SubscriptionRequest subscription = SubscriptionFor(request_);
  subscription.subscriber = this;
  subscription.is_latecomer = !share_bytes;
  subscription.share_bytes = share_bytes.value_or(0);
  recording->Subscribe(subscription);
  if (members_.size() == 1) task_->Wake();  // The counters have something to sample now.
  return true;
}

void LiveCapture::AddAll(const std::vector<std::shared_ptr<Recording>>& recordings) {
  const uint64_t share_bytes = context_.recording.budget.FirstShare(absl::c_count_if(
      recordings, [this](const auto& recording) { return filter_.Matches(recording->agent()); }));
  const absl::MutexLock lock(&mutex_);
  for (const auto& recording : recordings) {
    if (Add(recording, share_bytes)) recording->Wake();
  }
}

void LiveCapture::AddLatecomer(const std::shared_ptr<Recording>& recording) {
  const absl::MutexLock lock(&mutex_);
  if (records_on()) Add(recording, std::nullopt);
}

// A worker gets its rank from its parent, and so without a hello of its own.
void LiveCapture::ReconsiderCandidates() {
  std::map<uint32_t, std::shared_ptr<Recording>> candidates;
  {
    const absl::MutexLock lock(&mutex_);
    candidates = candidates_;
  }
  // Without the lock, which recordings need: the filter may search long command lines.
  for (const auto& [id, recording] : candidates) {
    const bool is_gone = recording->agent().departure() != Agent::Departure::kNone;
    if (!is_gone && !filter_.Matches(recording->agent())) continue;
    const absl::MutexLock lock(&mutex_);
    if (is_gone || Add(recording, std::nullopt)) candidates_.erase(id);
    recording->Wake();
  }
}

void LiveCapture::LookOutside(int64_t now_ns) {
  {
    const absl::MutexLock lock(&mutex_);
    if (!has_first_members_ || IsClosing()) return;
    if (is_brief() && now_ns - window_.start_ns > kSilentAgentNs) {
      for (const auto& [id, member] : members_) {
        // One that records has answered, although its native stacks may take long to unwind.
        if (member.stage >= Stage::kRecording) continue;
        outside_.StandInFor(member.recording->agent(), OutsideMembers::AgentFault::kSilent);
      }
    }
  }
  if (!records_on() || now_ns < next_look_outside_ns_) return;
  outside_.AddAgentless(context_.connected_agents());
  next_look_outside_ns_ = now_ns + kLookOutsideNs;
}

void LiveCapture::AwaitNoneAt(Stage stage, absl::Duration patience,
                              absl::FunctionRef<bool()> is_cancelled) {
  const int64_t deadline_ns = DaemonNowNs() + absl::ToInt64Nanoseconds(patience);
  const auto is_empty = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return members_at_stage_[static_cast<size_t>(stage)] == 0;
  };
  while (DaemonNowNs() < deadline_ns && !is_cancelled()) {
    std::vector<std::shared_ptr<Agent>> awaited;
    {
      const absl::MutexLock lock(&mutex_);
      context_.recording.scheduler.Await(mutex_, absl::Condition(&is_empty), kStoppedCheckPause);
      if (IsClosing()) return;
      for (const auto& [id, member] : members_) {
        if (member.stage == stage) awaited.push_back(member.recording->shared_agent());
      }
    }
    if (absl::c_all_of(awaited, std::mem_fn(&Agent::IsStoppedBySignal))) return;
    RenewLease();
  }
}

void LiveCapture::AwaitPrepared(absl::FunctionRef<bool()> is_cancelled) {
  if (!IsAllPast(request_)) outside_.AddAgentless(context_.connected_agents());
  {
    const absl::MutexLock lock(&mutex_);
    has_first_members_ = true;
    task_->Wake();
  }
  if (is_brief()) return;
  // An agent answers at the timeout even if a tracer is still attaching.
  AwaitNoneAt(Stage::kPreparing, SubscriptionFor(request_).attach_timeout + absl::Milliseconds(200),
              is_cancelled);
}

absl::Status LiveCapture::Start(int64_t start_ns, int64_t stop_ns) {
  if (past_ != nullptr) past_->FlushCounters();
  {
    const absl::MutexLock lock(&mutex_);
    if (window_.start_ns == kNeverNs) {
      if (IsClosing()) {
        return absl::FailedPreconditionError(
            absl::StrCat("the capture ended before it was started: ", host_.reason()));
      }
      const int64_t opens_ns = start_ns == 0 ? DaemonNowNs() : OnDaemonClock(start_ns);
      SetWindow(
          {opens_ns, stop_ns == 0 ? window_.stop_ns : std::max(opens_ns, OnDaemonClock(stop_ns))});
    }
  }
  if (!is_brief() && DaemonNowNs() + kStartLeadNs >= window().start_ns) {
    AwaitNoneAt(Stage::kPrepared, kStartPatience, [] { return false; });
  }
  return absl::OkStatus();
}

void LiveCapture::Stop(int64_t stop_ns) {
  const absl::MutexLock lock(&mutex_);
  // Events up to now may have been delivered, and after the stop agents no longer record.
  if (!IsClosing()) SetWindow({window_.start_ns, std::max(DaemonNowNs(), OnDaemonClock(stop_ns))});
}

void LiveCapture::Interrupt(absl::string_view reason) {
  const absl::MutexLock lock(&mutex_);
  const int64_t now_ns = DaemonNowNs();
  if (now_ns >= window_.stop_ns) return;
  if (!reason.empty()) Degrade(host_, kPartial, reason);
  SetWindow({window_.start_ns, now_ns});
}

bool LiveCapture::is_finished() const {
  const absl::MutexLock lock(&mutex_);
  return is_finished_;
}

void LiveCapture::AwaitFinish() {
  const absl::MutexLock lock(&mutex_);
  context_.recording.scheduler.Await(mutex_, absl::Condition(&is_finished_),
                                     absl::InfiniteDuration());
}

void LiveCapture::Discard() {
  Interrupt("");
  AwaitFinish();
  SpooledCapture::Discard();
}

std::string LiveCapture::Description() const {
  const int64_t stop_ns = window().stop_ns;
  const int64_t left_ns =
      stop_ns == kNeverNs ? request_.duration_ns() : std::max<int64_t>(stop_ns - DaemonNowNs(), 1);
  const std::string who = absl::StrCat(request_.owner().empty() ? "someone" : request_.owner(),
                                       " is capturing ", context_.options.host_name);
  if (left_ns <= 0) return who + " until they stop";
  const absl::Time end = absl::FromUnixNanos(NowNs()) + absl::Nanoseconds(left_ns);
  return absl::StrCat(who, " until ", absl::FormatTime("%H:%M:%S UTC", end, absl::UTCTimeZone()),
                      " (", FormatNanoseconds(static_cast<double>(left_ns)), " from now)");
}

v1::CaptureReport LiveCapture::BuildReport() const {
  v1::CaptureReport report;
  v1::Host& host = *report.mutable_host();
  report.set_spool_bytes(spool().size());
  const absl::MutexLock lock(&mutex_);
  host = host_;
  for (const auto& [id, process] : reports_) *host.add_processes() = process;
  outside_.AddReports(host);
  if (past_ != nullptr) past_->AddTo(host);
  if (request_.steps() != 0) steps_.AddTo(report);
  for (v1::Process& process : *host.mutable_processes()) {
    if (process.has_exit()) ShiftExit(*process.mutable_exit(), shift_ns_);
  }
  const Window window = OnOwnClock(window_);
  if (window.start_ns != kNeverNs) report.set_start_ns(window.start_ns);
  if (window.stop_ns != kNeverNs) report.set_stop_ns(window.stop_ns);
  return report;
}

v1::CaptureReport LiveCapture::BuildFinalReport() const {
  v1::CaptureReport report = BuildReport();
  report.set_finished(true);
  v1::Host& host = *report.mutable_host();
  if (is_brief()) FailProcessesWithoutSamples(host);
  {
    const absl::MutexLock lock(&mutex_);
    DescribeHostOutcome(filtered_out_, host);
  }
  ExplainAbsentProcesses(context_.unreached, context_.connected_agents(), caller_, filter_, host);
  return report;
}

v1::CaptureReport LiveCapture::Report() { return is_finished() ? final_report_ : BuildReport(); }

void LiveCapture::StartCounters() {
  counters_ = std::make_unique<CounterSampler>(
      NowNs(), CounterSourcesUnder(context_.options.host_root),
      [this](const Chunk& chunk, uint32_t process_id) {
        // Samples are the daemon's own, so they are not among the events that a job wrote.
        const absl::StatusOr<std::string> frame = EncodeFrame(chunk, process_id, /*events=*/0);
        const absl::Status stored = frame.ok() ? spool().Append(*frame) : frame.status();
        if (stored.ok()) return;
        const absl::MutexLock lock(&mutex_);
        AddNote(host_, "some counter samples were lost: " + MessageOf(stored));
      });
}

void LiveCapture::Finish() {
  if (records_on()) context_.sign.Lower();
  if (counters_ != nullptr) {
    const std::vector<std::string> notes = counters_->Finish(OnOwnClock(window()));
    counters_.reset();
    const absl::MutexLock lock(&mutex_);
    for (const std::string& note : notes) AddNote(host_, note);
  }
  final_report_ = BuildFinalReport();
  SaveReport(final_report_);
  context_.on_finish(final_report_);
  std::map<uint32_t, std::shared_ptr<Recording>> candidates;  // Each holds a socket open.
  {
    const absl::MutexLock lock(&mutex_);
    candidates.swap(candidates_);
    is_finished_ = true;
  }
  spool().Close();
}

Pause LiveCapture::Step() {
  if (is_finished()) return {};
  if (const absl::Duration lease = LeaseOf(request_); TimeUnused() > lease) {
    Interrupt(absl::StrCat("the capture ended early, because its client was gone for ",
                           absl::FormatDuration(lease)));
  }
  const int64_t now_ns = DaemonNowNs();
  if (now_ns >= next_reconsider_ns_ && !is_brief()) {
    ReconsiderCandidates();
    next_reconsider_ns_ = now_ns + kReconsiderNs;
  }
  LookOutside(now_ns);

  std::vector<std::shared_ptr<Recording>> finished;  // Destroyed once the lock is released.
  std::vector<SampledProcess> processes;
  Window window;
  size_t reported = 0;
  {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(members_, [&](const auto& entry) {
      const auto& [id, member] = entry;
      if (member.stage == Stage::kFinished) {
        finished.push_back(member.recording);
      } else {
        processes.push_back(member.recording->agent().Sampled());
      }
      return member.stage == Stage::kFinished;
    });
    if (is_brief() && has_first_members_ && members_.empty() &&
        outside_.RemoveFinished(/*then_close=*/false)) {
      window_.stop_ns = std::min(window_.stop_ns, now_ns - 1);
    }
    window = window_;
    reported = reports_.size();
  }
  finished.clear();
  const bool is_reading_outside = !outside_.RemoveFinished(/*then_close=*/now_ns > window.stop_ns);
  for (const auto& [id, pid] : outside_.Pids()) processes.push_back({id, pid});
  const bool is_over = now_ns > window.stop_ns && processes.empty() && !is_reading_outside;
  if (past_ != nullptr && window.start_ns != kNeverNs && !past_->Advance(window, is_over)) {
    return {kLastEventsPause};
  }
  if (is_over) {
    Finish();
    return {};
  }

  // A daemon that is killed in the first second must still leave word of whose events it spooled.
  const bool has_new_process = std::exchange(process_count_, reported) < reported;
  if (counters_ != nullptr) counters_->Update(NowNs(), OnOwnClock(window), std::move(processes));
  if (now_ns >= next_save_ns_ || has_new_process) {
    if (records_on()) context_.sign.Renew();
    SaveReport(BuildReport());
    next_save_ns_ = now_ns + kSaveReportNs;
  }
  const int64_t until_stop_ns = now_ns > window.stop_ns ? kNeverNs : window.stop_ns + 1 - now_ns;
  return {absl::Nanoseconds(std::min(kUpkeepNs, until_stop_ns))};
}

}  // namespace planetrace
