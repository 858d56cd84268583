#include "server/recording/subscription.h"

#include "absl/hash/hash.h"
#include "proto/base/status.h"
#include "proto/xplane/sample.h"
#include "proto/xplane/vocabulary.h"
#include "server/convert/slice.h"

namespace planetrace {
namespace {

constexpr int64_t kStopPatienceNs = abi::kStoppedPatienceMs * kNsPerMs;
constexpr int64_t kFrozenPatienceNs = 500 * kNsPerMs;
// A process that has lost its connection says so in shared memory just afterwards.
constexpr int64_t kLastWordsNs = 100 * kNsPerMs;
constexpr int64_t kLastWordsPollNs = 4 * kNsPerMs;
constexpr int64_t kFrozenPollNs = 100 * kNsPerMs;
constexpr size_t kMaxRememberedLines = 1 << 16;

size_t HashOfName(absl::string_view name) { return absl::Hash<absl::string_view>()(name); }

}  // namespace

Subscription::Subscription(Agent& agent, const SubscriptionRequest& request)
    : agent_(agent),
      request_(request),
      is_following_(!request.opens_in_past),
      facts_{.is_latecomer = request.is_latecomer,
             .is_brief = request.is_brief,
             .is_standing = request.is_standing,
             .opens_in_past = request.opens_in_past} {}

void Subscription::Refuse(std::string reason) { facts_.failure = std::move(reason); }

void Subscription::SendPrepare(uint64_t serial, SharedBuffer& buffer,
                               std::optional<uint32_t> account_index, const UniqueFd& memfd,
                               bool has_sized_buffer) {
  namespace field = abi::field;
  serial_ = serial;
  buffer_ = &buffer;
  account_index_ = account_index;
  account_ = account_index ? &buffer.OpenAccount(*account_index) : &buffer.untrusted_header();
  facts_.buffer_bytes = buffer.allowed_bytes();
  facts_.shares_buffer = !has_sized_buffer;
  facts_.has_other_size =
      request_.asked_bytes != 0 && !request_.writes_little &&
      request_.asked_bytes / abi::kMinBufferBytes != buffer.allowed_bytes() / abi::kMinBufferBytes;

  const Selection selection = request_.selection;
  abi::Message message(abi::MessageType::kPrepare, serial);
  if (account_index) {
    message.Add(field::kBufferBytes, buffer.bytes());
    message.Add(field::kAccount, *account_index);
    message.Add(field::kTagLevels, 1);
  }
  message.Add(field::kLevel, selection.level);
  message.Add(field::kTimeoutMs, absl::ToInt64Milliseconds(request_.attach_timeout));
  message.Add(field::kPopulate,
              !request_.is_latecomer && !request_.is_brief && !buffer.is_resizable());
  message.Add(field::kNvtx, selection.Has(Selection::kNvtx));
  message.Add(field::kGpu, selection.Has(Selection::kCupti));
  message.Add(field::kCuptiTeardown, request_.cupti_teardown);
  message.Add(field::kNccl, selection.Has(Selection::kNccl));
  message.Add(field::kPython, selection.Has(Selection::kPython));
  message.Add(field::kTorch, selection.Has(Selection::kTorch));
  message.Add(field::kTorchShapes, selection.Has(Selection::kTorchShapes));
  message.Add(field::kSampleHz,
              selection.Has(Selection::kSamples) ? request_.samples_per_second : 0);
  message.Add(field::kTraining, selection.Has(Selection::kTraining));
  message.Add(field::kDistributed, selection.Has(Selection::kDistributed));
  agent_.Send(message, memfd.get());
}

void Subscription::Follow(int64_t now_ns, const TickScale& scale) {
  const Window asked = window();
  if (asked.start_ns != kNeverNs && !std::exchange(is_following_, true)) {
    request_.subscriber->OnFollowing(agent_.id());
  }
  if (asked.start_ns != kNeverNs) account_->start_ticks = scale.TicksOf(asked.start_ns);
  if (asked.stop_ns != kNeverNs) account_->stop_ticks = scale.TicksOf(asked.stop_ns);
  if (!has_sent_start_ && !has_sent_stop() && now_ns <= asked.stop_ns &&
      now_ns + kStartLeadNs >= asked.start_ns) {
    agent_.Send(abi::Message(abi::MessageType::kStart, serial_));
    has_sent_start_ = true;
  }

  if (request_.is_brief && facts_.samples != 0)
    first_sample_ns_ = std::min(first_sample_ns_, now_ns);

  const Stage before = stage_;
  if (auto error = agent_.TakeAnswer(abi::MessageType::kPrepared, serial_)) {
    facts_.failure = *std::move(error);
    stage_ = Stage::kPrepared;
  }
  if (stage_ == Stage::kPrepared && account_->tracers_started != 0) stage_ = Stage::kRecording;
  if (stage_ != before) ReportProgress(scale);
}

bool Subscription::IsDueToStop(int64_t now_ns) const {
  return !has_sent_stop() &&
         now_ns > std::min(window().stop_ns, first_sample_ns_ + kBriefSamplingNs);
}

void Subscription::SendStop(int64_t now_ns) {
  abi::Message message(abi::MessageType::kStop, serial_);
  message.Add(abi::field::kKeepBuffer, account_index_.has_value());
  agent_.Send(message);
  stop_sent_ns_ = now_ns;
}

bool Subscription::PollForEnd(int64_t now_ns) {
  // Read first, so that an answer which came before the process left is not missed.
  const Agent::Departure departure = agent_.departure();
  if (agent_.TakeAnswer(abi::MessageType::kStopped, serial_)) facts_.has_stopped = true;
  if (facts_.has_stopped || !facts_.failure.empty()) return true;
  if (departure != Agent::Departure::kNone) {
    facts_.departure = departure;
    departed_ns_ = std::min(departed_ns_, now_ns);
    facts_.left_in_window = has_sent_start_ && departed_ns_ > window().start_ns;
    return departure != Agent::Departure::kLivesOn || account_->exited != 0 ||
           now_ns - departed_ns_ > kLastWordsNs;
  }
  if (!has_sent_stop() || now_ns - stop_sent_ns_ < kFrozenPatienceNs) return false;
  facts_.is_frozen = agent_.IsStoppedBySignal();
  return facts_.is_frozen || request_.is_brief || now_ns - stop_sent_ns_ > kStopPatienceNs;
}

int64_t Subscription::NextDueNs(int64_t now_ns) const {
  if (departed_ns_ != kNeverNs) return now_ns + kLastWordsPollNs;
  if (has_sent_stop()) return now_ns + kFrozenPollNs;
  const Window asked = window();
  return std::min(has_sent_start_ ? kNeverNs : asked.start_ns - kStartLeadNs, asked.stop_ns + 1);
}

// Readers take chunks with no rows first, and so know a GPU's UUID before they meet its events.
void Subscription::Announce(const Chunk& chunk) {
  if (chunk.plane_stats.empty() || !announced_planes_.insert(chunk.plane_name).second) return;
  ChunkBuilder builder(chunk.plane_name, chunk.plane_id);
  for (const Stat& stat : chunk.plane_stats) builder.AddPlaneStat(chunk.Resolve(stat));
  SharedChunk announcement(builder.chunk(), agent_.id());
  request_.subscriber->Take(announcement).IgnoreError();  // It holds no event.
}

void Subscription::RememberLines(const Chunk& chunk) {
  if (chunk.plane_name != kHostPlane) return;
  if (stored_line_names_.size() >= kMaxRememberedLines) stored_line_names_.clear();
  for (const Run& run : chunk.runs) {
    if (run.line.kind == LineKind::kCounters) continue;
    stored_line_names_[{run.line.id, run.line.kind}] = HashOfName(run.line.name);
  }
}

// A thread may get its name after its last event. An empty line under the new name tells readers.
void Subscription::RenameLines(const ThreadNames& names) {
  ChunkBuilder builder(kHostPlane);
  for (const auto& [line, stored_name] : stored_line_names_) {
    const absl::string_view name = names.Find(static_cast<uint32_t>(line.first));
    if (name.empty() || HashOfName(name) == stored_name) continue;
    builder.RunOf({line.first, line.second, std::string(name), window().start_ns});
  }
  if (builder.chunk().runs.empty()) return;
  SharedChunk renamed(builder.chunk(), agent_.id());
  request_.subscriber->Take(renamed).IgnoreError();  // It holds no event.
}

void Subscription::Take(SharedChunk& chunk) {
  const size_t rows = chunk.chunk().RowCount();
  if (rows == 0 || (request_.is_brief && !HoldsSamples(chunk.chunk()))) return;
  Announce(chunk.chunk());
  const absl::Status taken = request_.subscriber->Take(chunk);
  if (HoldsSamples(chunk.chunk())) {
    (taken.ok() ? facts_.samples : facts_.unspooled_samples) += CountSamples(chunk.chunk());
  } else {
    (taken.ok() ? facts_.events : facts_.unspooled) += rows;
  }
  if (taken.ok()) return RememberLines(chunk.chunk());
  facts_.spool_error = MessageOf(taken);
}

void Subscription::Count(Irregularity kind, Selection needs, std::optional<Span> span,
                         int64_t now_ns) {
  if (!request_.selection.Covers(needs)) return;
  // What has no time of its own is reported a little after it happened, also after the stop.
  const bool is_in_window = span ? window().Overlaps(*span) : now_ns >= window().start_ns;
  if (is_in_window || kind == Irregularity::kTooManyOpen) ++facts_.irregular[kind];
}

// The Python tracer reads the open calls when it starts, and not again for a later subscriber.
void Subscription::InheritLosses(const Subscription& earlier) {
  if ((request_.selection & earlier.request_.selection).Has(Selection::kPython) &&
      earlier.facts_.irregular.contains(Irregularity::kTooManyOpen)) {
    ++facts_.irregular[Irregularity::kTooManyOpen];
  }
}

void Subscription::TakeAlone(const ConvertedChunk& converted) {
  const std::optional<Slice> slice = Slice::For(converted, request_.selection, window());
  if (!slice) return;
  Chunk copy = slice->CopyFrom(converted.chunk);
  SharedChunk chunk(copy, agent_.id());
  Take(chunk);
}

void Subscription::TakeLast(ProcessConverter& converter, int64_t buffer_first_full_ns) {
  if (!is_following_) return;
  Window asked = window();
  facts_.was_full_before = has_sent_start_ && buffer_first_full_ns < asked.start_ns;
  TakeAlone(converter.OpenEvents());
  // CUPTI was not meant to see what ran before it started.
  if (request_.opens_in_past) asked.start_ns = std::min(started_ns_, asked.stop_ns);
  for (const ConvertedChunk& unseen : converter.UnseenGpuWork(request_.selection, asked)) {
    facts_.unseen_gpu_ns = std::max(facts_.unseen_gpu_ns,
                                    std::min(unseen.extent.end_ns, asked.stop_ns) - asked.start_ns);
    TakeAlone(unseen);
  }
  RenameLines(converter.thread_names());
}

// It is converted only once, since a scale is good only for the recent past.
int64_t Subscription::StartedNs(const TickScale& scale) {
  if (const uint64_t ticks = account_->started_ticks; started_ns_ == kNeverNs && ticks != 0) {
    started_ns_ = scale.NsOf(ticks);
  }
  return started_ns_;
}

v1::Process Subscription::Describe(const TickScale& scale) {
  if (account_ != nullptr) {
    facts_.has_begun = StartedNs(scale) != kNeverNs;
    facts_.late_ns = facts_.has_begun ? started_ns_ - window().start_ns : 0;
    facts_.traces_gpu = request_.selection.Has(Selection::kCupti) &&
                        buffer_->untrusted_header().expects_gpu_work != 0;
  }
  v1::Process process = agent_.Describe(request_.with_arguments);
  DescribeOutcome(facts_, account_, process);
  return process;
}

void Subscription::ReportProgress(const TickScale& scale) {
  agent_.WatchMemory();
  request_.subscriber->OnProgress(stage_, Describe(scale));
}

v1::Process Subscription::Outcome(const TickScale& scale, const std::string& corruption) {
  facts_.corruption = corruption;
  facts_.is_final = true;
  return Describe(scale);
}

}  // namespace planetrace
