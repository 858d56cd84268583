#include "server/history/follower.h"

#include "absl/algorithm/container.h"
#include "proto/base/exit_text.h"
#include "proto/base/outcome.h"
#include "proto/base/units.h"
#include "proto/xplane/sample.h"

namespace planetrace {
namespace {

constexpr int64_t kResubscribeNs = 5000 * kNsPerMs;
constexpr absl::Duration kHistoryAttachTimeout = absl::Seconds(20);

}  // namespace

Follower::Follower(std::shared_ptr<Recording> recording, FrameRing& ring, DaemonClock& clock)
    : id_(recording->agent().id()),
      sampled_(recording->agent().Sampled()),
      ring_(ring),
      clock_(clock),
      recording_(std::move(recording)),
      tracker_(recording_->agent().Describe().pid()) {
  const Agent& agent = recording_->agent();
  remembered_ = {
      .host_pid = sampled_.pid, .slurm_job = agent.slurm_job(), .since_ns = clock_.NowNs()};
  window_.start_ns = remembered_.since_ns;
  if (agent.has_sampler()) return;
  subscribe_at_ns_ = kNeverNs;
  NoteGap(remembered_.since_ns,
          absl::StrCat("its agent, release ", agent.release(),
                       ", is too old for the history: restart the job with a newer planetrace"));
}

// It lasts until the next subscription records.
void Follower::NoteGap(int64_t now_ns, std::string reason) {
  if (losses_.empty() || losses_.back().span.end_ns != kNeverNs) {
    losses_.push_back({{now_ns, kNeverNs}, 0, std::move(reason)});
  }
}

void Follower::Maintain() {
  std::shared_ptr<Recording> ended;  // Destroyed once the lock is released.
  const absl::MutexLock lock(&mutex_);
  if (is_subscribed_ || recording_ == nullptr) return;
  const Agent& agent = recording_->agent();
  const int64_t now_ns = clock_.NowNs();
  if (agent.departure() != Agent::Departure::kNone) {
    if (!remembered_.has_ended()) remembered_.process = agent.Describe(/*with_arguments=*/true);
    remembered_.ended_ns = std::min(remembered_.ended_ns, now_ns);
    remembered_.short_command = agent.Describe().command();
    ended = std::move(recording_);
  } else if (now_ns >= subscribe_at_ns_) {
    is_subscribed_ = true;
    if (reported_ns_ != 0) resumed_ns_ = now_ns;
    reported_ns_ = now_ns;
    reported_drops_ = reported_gaps_ = 0;
    recording_->Subscribe({.subscriber = this,
                           .selection = kHistorySelection,
                           .samples_per_second = kHistorySamplesPerSecond,
                           .attach_timeout = kHistoryAttachTimeout,
                           .is_latecomer = true,
                           .is_standing = true,
                           .sees_open_events = true,
                           .writes_little = true});
    recording_->Wake();
  }
}

void Follower::Stop() {
  const absl::MutexLock lock(&mutex_);
  subscribe_at_ns_ = kNeverNs;
  window_.stop_ns = std::min(window_.stop_ns, clock_.NowNs());
  if (recording_ != nullptr) recording_->Wake();
}

Window Follower::window() const {
  const absl::MutexLock lock(&mutex_);
  return window_;
}

absl::Status Follower::Take(SharedChunk& chunk) {
  const size_t rows = chunk.chunk().RowCount();
  if (rows == 0) return absl::OkStatus();
  const absl::StatusOr<std::string>& frame = chunk.Frame(/*shift_ns=*/0);
  if (!frame.ok()) return frame.status();
  ring_.Add(id_, KeptFrame::Of(chunk.chunk(), *frame, HoldsSamples(chunk.chunk()) ? 0 : rows));
  const absl::MutexLock lock(&mutex_);
  tracker_.Add(chunk.chunk());
  return absl::OkStatus();
}

void Follower::SeeOpenEvents(uint32_t /*process_id*/, const Chunk& open) {
  const absl::MutexLock lock(&mutex_);
  tracker_.SetOpenEvents(open);
}

void Follower::OnProgress(Stage stage, v1::Process process) {
  const absl::MutexLock lock(&mutex_);
  const int64_t now_ns = clock_.NowNs();
  if (stage == Stage::kRecording) {
    for (Loss& loss : losses_) loss.span.end_ns = std::min(loss.span.end_ns, now_ns);
  }
  if (process.dropped() > reported_drops_) {
    losses_.push_back({{reported_ns_, now_ns}, process.dropped() - reported_drops_});
  }
  const auto gaps = process.counts().find("gaps_in_samples");
  if (gaps != process.counts().end() &&
      std::exchange(reported_gaps_, gaps->second) < gaps->second) {
    losses_.push_back(
        {{reported_ns_, now_ns}, 0, "its stack samples have gaps, since its buffer was full"});
  }
  reported_ns_ = now_ns;
  reported_drops_ = process.dropped();
  if (stage != Stage::kFinished) return;

  is_subscribed_ = false;
  const Agent& agent = recording_->agent();
  if (agent.departure() == Agent::Departure::kNone) {
    subscribe_at_ns_ = std::max(subscribe_at_ns_, now_ns + kResubscribeNs);
    NoteGap(now_ns,
            absl::StrCat("the history could not record it for some time: ",
                         process.reason().empty() ? "its agent stopped" : process.reason()));
    return;
  }
  remembered_.short_command = std::move(*process.mutable_command());
  // It may have left only after the subscription's last report.
  const v1::Process latest = agent.Describe(/*with_arguments=*/true);
  process.set_command(latest.command());
  if (latest.has_exit()) *process.mutable_exit() = latest.exit();
  // These count its whole life, and an excerpt has its own.
  process.clear_events();
  process.clear_samples();
  process.clear_dropped();
  remembered_.process = std::move(process);
  remembered_.ended_ns = now_ns;
}

bool Follower::is_subscribed() const {
  const absl::MutexLock lock(&mutex_);
  return is_subscribed_;
}

bool Follower::AwaitsLastEvents() const {
  const absl::MutexLock lock(&mutex_);
  return is_subscribed_ && recording_->agent().departure() != Agent::Departure::kNone;
}

int64_t Follower::ended_ns() const {
  const absl::MutexLock lock(&mutex_);
  return remembered_.ended_ns;
}

int64_t Follower::failed_ns() const {
  const absl::MutexLock lock(&mutex_);
  return HasFailed(remembered_.process) ? remembered_.ended_ns : kNeverNs;
}

v1::Progress Follower::Progress() const {
  const absl::MutexLock lock(&mutex_);
  v1::Progress progress = tracker_.Describe(clock_.NowNs());
  progress.set_process_id(id_);
  progress.set_since_ns(remembered_.since_ns);
  if (remembered_.has_ended()) progress.set_ended_ns(remembered_.ended_ns);
  // While nothing is recorded, it must not seem to stand still.
  if (!remembered_.has_ended()) {
    progress.set_progress_ns(
        std::max(progress.progress_ns(), is_subscribed_ ? resumed_ns_ : clock_.NowNs()));
  }
  return progress;
}

RememberedProcess Follower::Remembered() const {
  const absl::MutexLock lock(&mutex_);
  RememberedProcess remembered = remembered_;
  if (!remembered.has_ended()) {
    remembered.process = recording_->agent().Describe(/*with_arguments=*/true);
    remembered.short_command = recording_->agent().Describe().command();
  }
  return remembered;
}

Excerpt Follower::Read(Window window) const {
  Excerpt excerpt{.frames = ring_.FramesIn(id_, window)};
  if (const int64_t lost_ns = ring_.CrowdedOutUntilNs(id_) - window.start_ns; lost_ns > 0) {
    excerpt.losses.push_back(absl::StrCat("the history had no room for the first ",
                                          FormatNanoseconds(static_cast<double>(lost_ns)),
                                          " of the window: raise the daemon's --history-size"));
  }
  const absl::MutexLock lock(&mutex_);
  for (const Loss& loss : losses_) {
    if (!window.Overlaps(loss.span)) continue;
    excerpt.dropped += loss.dropped;
    if (!loss.reason.empty() && !absl::c_linear_search(excerpt.losses, loss.reason)) {
      excerpt.losses.push_back(loss.reason);
    }
  }
  return excerpt;
}

void Follower::ForgetBefore(int64_t time_ns) {
  ring_.ForgetBefore(id_, time_ns);
  const absl::MutexLock lock(&mutex_);
  while (!losses_.empty() && losses_.front().span.end_ns < time_ns) losses_.pop_front();
}

}  // namespace planetrace
