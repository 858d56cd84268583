#include "server/outside/outside_recording.h"

#include <cstring>

#include "absl/time/clock.h"
#include "proto/base/exit_text.h"
#include "proto/base/outcome.h"
#include "proto/base/process_stat.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "server/convert/slice.h"
#include "server/counters/kernel_files.h"
#include "server/outside/mapped_files.h"
#include "tracer/abi/ticks.h"

namespace planetrace {
namespace {

constexpr uint32_t kDescriptorsForEachProcess = 64;
constexpr int64_t kOutsideReportNs = 250 * kNsPerMs;
constexpr int kMostRemarks = 16;
constexpr size_t kRecordAlignment = 8;

// Only this process's own thread waits, and as a rule not at all.
std::optional<int> AwaitWaitStatus(const KernelExit& kernel) {
  constexpr int kMostTries = 100;
  KernelExit::Reading reading = kernel.Read();
  for (int tries = 0; reading.may_tell_more && tries < kMostTries; ++tries) {
    absl::SleepFor(absl::Milliseconds(2));
    reading = kernel.Read();
  }
  return reading.wait_status;
}

}  // namespace

OutsideRecording::OutsideRecording(const RecordingContext& context, Request request)
    : context_(context),
      request_(std::move(request)),
      report_(request_.process),
      outcome_(request_.process),
      samples_(std::in_place, static_cast<PlaneOutput&>(*this), thread_names_,
               FileSource{request_.credentials.uid,
                          OpenerOfMappedFiles(request_.key, request_.credentials)}),
      task_(context.scheduler.NewTask([this] { return Step(); })) {}

OutsideRecording::~OutsideRecording() = default;

void OutsideRecording::EndEarly() {
  must_end_ = true;
  Wake();
}

bool OutsideRecording::AbandonIfStuck(absl::Duration patience) {
  int64_t since_ns = reading_since_ns_;
  return absl::Nanoseconds(abi::ReadClockNs(CLOCK_MONOTONIC) - since_ns) >= patience &&
         reading_since_ns_.compare_exchange_strong(since_ns, kAbandoned);
}

v1::Process OutsideRecording::Report() const {
  const absl::MutexLock lock(&mutex_);
  return report_;
}

void OutsideRecording::ReadClock() {
  const DaemonClock::Reading reading = context_.clock.Read();
  now_ns = reading.now_ns;
  scale = reading.scale;
}

bool OutsideRecording::Write(abi::RecordType type, std::initializer_list<std::string_view> parts) {
  record_.clear();
  for (const std::string_view part : parts) record_ += part;
  record_.resize((record_.size() + kRecordAlignment - 1) / kRecordAlignment * kRecordAlignment);
  if (type == abi::RecordType::kSampleTick) {
    ReadClock();
    first_tick_ns_ = std::min(first_tick_ns_, now_ns);
  }
  const abi::RecordHead head{
      .type = type, .value = static_cast<uint32_t>(record_.size()), .ticks = scale.TicksOf(now_ns)};
  memcpy(record_.data(), &head, sizeof head);
  if (!samples_->Add(/*writer=*/0, head, record_)) {
    Degrade(outcome_, kPartial, "it has more threads or frames than the daemon keeps");
    must_end_ = true;
  }
  return true;
}

void OutsideRecording::Remark(const char* text) {
  if (outcome_.notes_size() < kMostRemarks) AddNote(outcome_, ValidUtf8(text));
}

void OutsideRecording::Deliver(ConvertedChunk converted) {
  chunks_.push_back(std::move(converted));
}

void OutsideRecording::Count(Irregularity kind, Selection /*needs*/, std::optional<Span> /*span*/) {
  ++facts_.irregular[kind];
}

bool OutsideRecording::Open() {
  absl::StatusOr<OpenProcess> process = OpenProcess::Open(request_.key);
  if (!process.ok()) {
    Degrade(outcome_, absl::IsNotFound(process.status()) ? kSkipped : kFailed,
            process.status().message());
    return false;
  }
  kernel_exit_.emplace(request_.key.pid, /*socket=*/-1, /*may_inspect=*/true);
  symbols_.emplace(process_.emplace(*std::move(process)));
  sampler_ =
      std::make_unique<stacks::Sampler>(process_->memory(), process_->folder_fd(), request_.key.pid,
                                        *symbols_, static_cast<stacks::RecordSink&>(*this));
  sampler_->LimitDescriptors(kDescriptorsForEachProcess);
  sampler_->SetRate(kSamplesPerSecond);
  return true;
}

void OutsideRecording::NoteDeparture() {
  const std::optional<abi::ProcessStat> stat = ReadProcessStat(process_->folder());
  has_seen_exec_ = stat && (stat->flags & kExitingFlag) == 0;
  std::string what = "it called exec";
  if (!has_seen_exec_) {
    v1::Exit& exit = *outcome_.mutable_exit();
    exit.set_time_ns(now_ns);
    if (const auto status = AwaitWaitStatus(*kernel_exit_)) SetWaitStatus(*status, exit);
    what = IsStatusKnown(exit) ? "it " + StatusText(outcome_) : "it ended, with an unknown status,";
  }
  if (first_tick_ns_ == kNeverNs) {
    Degrade(outcome_, kSkipped, absl::StrCat(what, " before it could be read"));
  } else if (!request_.is_brief) {
    AddNote(outcome_, absl::StrCat(what, " during the capture"));
  }
}

bool OutsideRecording::Sample(Window window, bool is_last) {
  const ScopedCredentials as_caller(request_.credentials);
  if (!as_caller.status().ok()) {
    Degrade(outcome_, kFailed, as_caller.status().message());
    return false;
  }
  if (!process_ && !Open()) return false;
  if (request_.only_while_stopped && !IsProcessStopped(process_->folder())) return false;
  const bool is_due = now_ns >= window.start_ns && (is_last || sampler_->NsUntilTick() <= 0);
  if (!process_->HasLeft() && (!is_due || (is_last ? sampler_->TickAtEdge() : sampler_->Tick())))
    return true;
  NoteDeparture();
  return false;
}

void OutsideRecording::HandOverChunks(Window window) {
  for (const ConvertedChunk& converted : std::exchange(chunks_, {})) {
    const std::optional<Slice> slice =
        Slice::For(converted, {.tracers = Selection::kSamples}, window);
    if (!slice) continue;
    Chunk copy = slice->CopyFrom(converted.chunk);
    if (copy.RowCount() == 0) continue;
    SharedChunk shared(copy, request_.process.id());
    const absl::Status taken = request_.subscriber->Take(shared);
    (taken.ok() ? facts_.samples : facts_.unspooled_samples) += CountSamples(copy);
    if (!taken.ok()) facts_.spool_error = MessageOf(taken);
  }
}

Pause OutsideRecording::Step() {
  if (is_finished_) return {};
  // The thread lasts until the recording finishes.
  if (!wake_ups_) wake_ups_.emplace();
  if (sampler_) wake_ups_->Set(sampler_->JobHasRunLately());
  ReadClock();
  const Window window = request_.subscriber->window();
  const int64_t stop_ns = request_.is_brief
                              ? std::min(window.stop_ns, first_tick_ns_ + kBriefSamplingNs)
                              : window.stop_ns;
  const bool is_last = must_end_ || now_ns > stop_ns;
  reading_since_ns_ = abi::ReadClockNs(CLOCK_MONOTONIC);
  const bool goes_on = Sample(window, is_last) && !is_last;
  if (reading_since_ns_.exchange(kNotReading) == kAbandoned) {
    is_finished_ = true;
    return {};
  }
  goes_on ? samples_->FlushIfOld() : samples_->Flush();
  HandOverChunks(window);

  if (!goes_on || now_ns >= next_report_ns_) {
    v1::Process report = outcome_;
    DescribeSamples(facts_, report);
    const absl::MutexLock lock(&mutex_);
    report_ = std::move(report);
    next_report_ns_ = now_ns + kOutsideReportNs;
  }
  if (!goes_on) {
    // Closing their files can take seconds, and whoever destroys the recording holds locks.
    sampler_.reset();
    samples_.reset();
    is_finished_ = true;
    request_.on_finish();
    return {};
  }
  const int64_t until_tick_ns =
      now_ns < window.start_ns ? window.start_ns - now_ns : sampler_->NsUntilTick();
  return {absl::Nanoseconds(std::min({until_tick_ns, stop_ns + 1 - now_ns, kOutsideReportNs}))};
}

}  // namespace planetrace
