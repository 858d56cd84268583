#include "server/recording/process_recording.h"

#include "absl/time/clock.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/xplane/frame.h"

namespace planetrace {
namespace {

constexpr uint32_t kDefaultLevel = 2;
constexpr absl::Duration kDrainPause = absl::Milliseconds(4);
constexpr size_t kPiecesWorthNoPause = 16;
constexpr uint32_t kPopulatedEachRound = 512 << 10;
constexpr int64_t kFlushPs = 500 * kPsPerMs;
constexpr int64_t kPublishPs = 100 * kPsPerMs;
// Longer than an agent waits for its tracers.
constexpr int64_t kStopPatiencePs = 6000 * kPsPerMs;
constexpr int64_t kFrozenPatiencePs = 500 * kPsPerMs;
// A process that has lost its connection says so in shared memory just afterwards.
constexpr int64_t kLastWordsPs = 100 * kPsPerMs;

}  // namespace

ProcessRecording::ProcessRecording(const CapturePlan& plan, std::shared_ptr<Agent> agent,
                                   uint32_t buffer_bytes, bool is_latecomer)
    : plan_(plan),
      agent_(std::move(agent)),
      buffer_bytes_(buffer_bytes),
      output_{plan.clock, {}, [this](const Chunk& chunk) { Deliver(chunk); }},
      facts_{.buffer_bytes = buffer_bytes, .is_latecomer = is_latecomer},
      report_(agent_->Describe(plan.options.arguments())),
      thread_(&ProcessRecording::Run, this) {}

ProcessRecording::~ProcessRecording() { thread_.join(); }

v1::Process ProcessRecording::Report() const {
  const absl::MutexLock lock(&mutex_);
  return report_;
}

void ProcessRecording::Run() {
  if (buffer_bytes_ == 0) {
    facts_.failure =
        "the daemon's shared memory is all in use: raise its --buffer-budget, or filter processes";
  } else if (agent_->Describe().status() != kFailed) {
    const auto buffer = SharedBuffer::Create(buffer_bytes_, plan_.clock.kind);
    if (buffer.ok()) return Record(**buffer);
    facts_.failure = "the daemon " + MessageOf(buffer.status());
  }
  agent_->Send(abi::Message(abi::MessageType::kIdle, 0));
  Publish(nullptr);
  stage_ = Stage::kFinished;
}

void ProcessRecording::SendPrepare(const UniqueFd& memfd) const {
  const v1::CaptureOptions& options = plan_.options;
  abi::Message message(abi::MessageType::kPrepare, plan_.serial);
  message.Add(abi::field::kLevel, options.level() == 0
                                      ? kDefaultLevel
                                      : std::min<uint32_t>(options.level(), INT16_MAX));
  message.Add(abi::field::kTimeoutMs, absl::ToInt64Milliseconds(plan_.attach_timeout));
  message.Add(abi::field::kPopulate, !facts_.is_latecomer);
  message.Add(abi::field::kGpu, !options.no_gpu());
  message.Add(abi::field::kCuptiTeardown, options.cupti_teardown());
  message.Add(abi::field::kPython, options.python());
  message.Add(abi::field::kTorch, options.torch() || options.torch_shapes());
  message.Add(abi::field::kTorchShapes, options.torch_shapes());
  agent_->Send(message, memfd.get());
}

void ProcessRecording::Deliver(const Chunk& chunk) {
  if (plan_.counters != nullptr) plan_.counters->Notice(chunk);
  const size_t rows = chunk.RowCount();
  const absl::StatusOr<std::string> frame = EncodeFrame(chunk, agent_->id(), rows);
  const absl::Status stored = frame.ok() ? plan_.spool->Append(*frame) : frame.status();
  (stored.ok() ? facts_.events : facts_.unspooled) += rows;
  if (!stored.ok()) facts_.spool_error = MessageOf(stored);
}

void ProcessRecording::FollowWindow(abi::Header& header) {
  const CaptureClock& clock = plan_.clock;
  const Window window = output_.window = plan_.window();
  if (window.start_ps != kNeverPs) header.start_ticks = clock.TicksOfPs(window.start_ps);
  if (window.stop_ps != kNeverPs) header.stop_ticks = clock.TicksOfPs(window.stop_ps);
  header.heartbeat.fetch_add(1, std::memory_order_relaxed);

  const int64_t now_ps = clock.NowPs();
  if (now_ps > window.stop_ps && stop_sent_ps_ == kNeverPs) {
    agent_->Send(abi::Message(abi::MessageType::kStop, plan_.serial));
    stop_sent_ps_ = now_ps;
  } else if (!has_sent_start_ && now_ps + kStartLeadPs >= window.start_ps) {
    agent_->Send(abi::Message(abi::MessageType::kStart, plan_.serial));
    has_sent_start_ = true;
  }
  if (stage_ == Stage::kPreparing) {
    if (const auto answer =
            agent_->Await(abi::MessageType::kPrepared, plan_.serial, absl::InfinitePast())) {
      facts_.failure = ValidUtf8(std::string(answer->Text(abi::field::kError)));
      stage_ = Stage::kPrepared;
    }
  }
  if (stage_ == Stage::kPrepared && header.tracers_started != 0) stage_ = Stage::kRecording;
}

bool ProcessRecording::IsOver(const abi::Header& header) {
  const int64_t now_ps = plan_.clock.NowPs();
  if (!facts_.failure.empty() || !facts_.corruption.empty()) return true;
  const Agent::Departure departure = agent_->departure();
  if (agent_->Await(abi::MessageType::kStopped, plan_.serial, absl::InfinitePast())) {
    facts_.has_stopped = true;
    return true;
  }
  if (departure != Agent::Departure::kNone) {
    facts_.departure = departure;
    departed_ps_ = std::min(departed_ps_, now_ps);
    facts_.left_in_window = has_sent_start_ && departed_ps_ > plan_.start_ps;
    return departure != Agent::Departure::kLivesOn || header.exited != 0 ||
           now_ps - departed_ps_ > kLastWordsPs;
  }
  if (stop_sent_ps_ == kNeverPs || now_ps - stop_sent_ps_ < kFrozenPatiencePs) return false;
  facts_.is_frozen = agent_->IsStoppedBySignal();
  return facts_.is_frozen || now_ps - stop_sent_ps_ > kStopPatiencePs;
}

size_t ProcessRecording::Drain(SharedBuffer& buffer, ProcessConverter& converter) {
  if (!facts_.corruption.empty()) return 0;
  const absl::StatusOr<size_t> pieces = buffer.Drain([&](const SharedBuffer::Piece& piece) {
    // Read after the copy, it is set before any scope that the copy holds a launch in.
    if (buffer.untrusted_header().expects_gpu_work != 0) converter.ExpectGpuWork();
    // A piece can hold events from after a Start that came in the middle of this round.
    output_.window = plan_.window();
    output_.recording_since_ps = plan_.clock.PsOfTicks(buffer.untrusted_header().started_ticks);
    RETURN_IF_ERROR(converter.Add(piece.writer, piece.thread_id, piece.records));
    if (piece.is_last) converter.EndWriter(piece.writer);
    return absl::OkStatus();
  });
  converter.EndRound();
  if (!pieces.ok()) facts_.corruption = MessageOf(pieces.status());
  return pieces.value_or(0);
}

void ProcessRecording::Record(SharedBuffer& buffer) {
  abi::Header& header = buffer.untrusted_header();
  auto converter =
      std::make_unique<ProcessConverter>(output_, buffer.untrusted_names(), plan_.scratch_folder);
  // A latecomer is waiting for its buffer, and may be gone before it has used much of it.
  if (!facts_.is_latecomer) buffer.Populate(buffer_bytes_);
  SendPrepare(buffer.TakeFd());
  FollowWindow(header);
  if (!has_sent_start_) agent_->Send(abi::Message(abi::MessageType::kIdle, 0));
  int64_t next_flush_ps = plan_.clock.NowPs() + kFlushPs;
  int64_t next_publish_ps = 0;
  for (FollowWindow(header); !IsOver(header); FollowWindow(header)) {
    const size_t pieces = Drain(buffer, *converter);
    buffer.Populate(kPopulatedEachRound);
    const int64_t now_ps = plan_.clock.NowPs();
    if (now_ps >= next_flush_ps) {
      converter->Flush();
      next_flush_ps = now_ps + kFlushPs;
    }
    if (now_ps >= next_publish_ps) {
      Publish(&buffer);
      next_publish_ps = now_ps + kPublishPs;
    }
    if (pieces < kPiecesWorthNoPause) absl::SleepFor(kDrainPause);
  }
  if (stop_sent_ps_ == kNeverPs) agent_->Send(abi::Message(abi::MessageType::kStop, plan_.serial));

  // The second pass finds a chunk that was sealed while the first went by.
  Drain(buffer, *converter);
  Drain(buffer, *converter);
  if (buffer.has_stranded_chunks() && facts_.corruption.empty()) {
    facts_.corruption = "chunks out of sequence";
  }
  converter->Finish(std::min(departed_ps_, plan_.clock.NowPs()));
  facts_.gpu = converter->gpu_counts();
  converter.reset();
  facts_.is_final = true;
  Publish(&buffer);
  stage_ = Stage::kFinished;
}

void ProcessRecording::Publish(const SharedBuffer* buffer) {
  v1::Process process = agent_->Describe(plan_.options.arguments());
  DescribeOutcome(facts_, buffer, output_, process);
  const absl::MutexLock lock(&mutex_);
  report_ = std::move(process);
}

}  // namespace planetrace
