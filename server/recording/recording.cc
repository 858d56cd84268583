#include "server/recording/recording.h"

#include "absl/algorithm/container.h"
#include "proto/base/contract.h"
#include "proto/base/status.h"
#include "server/convert/slice.h"

namespace planetrace {
namespace {

// A job that has lately filled chunks quickly is read this often, so that it need not ring. Ringing
// costs it a system call, and the kernel may then run the daemon on the job's own core.
constexpr absl::Duration kDrainPause = absl::Milliseconds(4);
constexpr int64_t kBusyForNs = 100 * kNsPerMs;
constexpr int64_t kQuickChunksNs = 15 * kNsPerMs;  // A sampler alone fills them more slowly.
constexpr size_t kPiecesWorthNoPause = 16;
constexpr uint32_t kPopulatedEachRound = 512 << 10;
constexpr uint64_t kBriefBufferBytes = 2 * abi::kMinBufferBytes;
constexpr int64_t kFlushNs = 500 * kNsPerMs;
constexpr int64_t kStandingFlushNs = 1000 * kNsPerMs;  // Longer chunks take less room.
constexpr int64_t kReportNs = 100 * kNsPerMs;
// The first pass may miss a chunk that is sealed as it goes by, and a record that depends on other
// threads' records takes effect one pass after it is read.
constexpr int kLastPasses = 3;

FileSource FilesPassedBy(const Agent& agent) {
  // The file was sent before its record was written, so only a busy hub makes this wait.
  return {agent.uid(), [files = agent.files(), uid = agent.uid()](const MappedFile& file) {
            return files->Take(uid, file.mapping.Ticket(), absl::Seconds(1));
          }};
}

}  // namespace

Recording::Recording(const RecordingContext& context, std::shared_ptr<Agent> agent)
    : context_(context),
      agent_(std::move(agent)),
      task_(context.scheduler.NewTask([this] { return Step(); })) {}

Recording::~Recording() = default;

void Recording::Subscribe(const SubscriptionRequest& request) {
  const absl::MutexLock lock(&mutex_);
  requests_.push_back(request);
  has_work_ = true;
}

void Recording::Wake() {
  const absl::MutexLock lock(&mutex_);
  if (has_work_) task_->Wake();
}

void Recording::AnswerHello(absl::FunctionRef<void()> subscribe_all) {
  const uint64_t serial = agent_->hello_serial();
  {
    const absl::MutexLock lock(&mutex_);
    is_gathering_ = true;
  }
  subscribe_all();
  const absl::MutexLock lock(&mutex_);
  is_gathering_ = false;
  if (!has_work_) return agent_->Send(abi::Message(abi::MessageType::kIdle, serial));
  new_hello_ = serial;
  task_->Wake();
}

// Sets `now_ns` and `scale`, which the converter reads too: see PlaneOutput.
void Recording::ReadClock() {
  const DaemonClock::Reading reading = context_.clock.Read();
  now_ns = reading.now_ns;
  scale = reading.scale;
}

uint64_t Recording::ShareFor(const SubscriptionRequest& request) const {
  if (request.is_brief) return kBriefBufferBytes;
  if (request.asked_bytes != 0) return request.asked_bytes;
  if (request.writes_little) return context_.budget.StandingShare();
  return request.is_latecomer ? context_.budget.LateShare() : request.share_bytes;
}

absl::Status Recording::OpenBuffer(const SubscriptionRequest& request) {
  BufferBudget& budget = context_.budget;
  const uint32_t bytes = request.asked_bytes != 0 ? budget.Take(request.asked_bytes)
                                                  : budget.TakeShare(ShareFor(request));
  if (bytes == 0) {
    return absl::ResourceExhaustedError(
        "the daemon's shared memory is all in use: raise its --buffer-budget, or filter processes");
  }
  const bool is_resizable = context_.keeps_history && agent_->has_sampler();
  auto buffer = SharedBuffer::Create(is_resizable ? abi::kMaxBufferBytes : bytes,
                                     context_.clock.kind(), agent_->accounts());
  if (!buffer.ok()) {
    budget.GiveBack(bytes);
    return absl::InternalError("the daemon " + MessageOf(buffer.status()));
  }
  buffer_ = *std::move(buffer);
  if (is_resizable) buffer_->Allow(bytes);
  converter_ = std::make_unique<ProcessConverter>(static_cast<PlaneOutput&>(*this),
                                                  buffer_->untrusted_names(),
                                                  context_.scratch_folder, FilesPassedBy(*agent_));
  // A latecomer is waiting for its buffer, and may be gone before it has used much of it.
  if (!request.is_latecomer && !request.is_brief) buffer_->Populate(bytes);
  has_brief_buffer_ = request.is_brief;
  next_flush_ns_ = now_ns + kFlushNs;
  return absl::OkStatus();
}

void Recording::ResizeBuffer(uint64_t bytes) {
  buffer_->Allow(context_.budget.Resize(buffer_->allowed_bytes(), bytes));
}

bool Recording::AllWriteLittle() const {
  return absl::c_all_of(active_,
                        [](const Subscription& one) { return one.request().writes_little; });
}

// Each thread that has written keeps a chunk until that is full, however long it then idles.
void Recording::GrowBufferForThreads() {
  const uint32_t bytes = buffer_->allowed_bytes();
  const auto chunks = static_cast<int32_t>(abi::Layout(bytes).chunks);
  if (buffer_->is_resizable() && buffer_->untrusted_header().free_chunks < chunks * 3 / 4) {
    ResizeBuffer(std::clamp<uint64_t>(context_.budget.LateShare(), bytes, uint64_t{2} * bytes));
  }
}

void Recording::CloseBuffer() {
  if (agent_->accounts() != 0) agent_->Send(abi::Message(abi::MessageType::kStop, 0));
  context_.budget.GiveBack(buffer_->allowed_bytes());
  converter_.reset();
  buffer_.reset();
  has_brief_buffer_ = false;
  corruption_.clear();
  first_full_ns_ = kNeverNs;
  names_released_ = next_account_ = 0;
  unanswered_stops_.clear();
}

// They are used in turn, since a thread that was held up may still count a drop in an old one.
absl::StatusOr<std::optional<uint32_t>> Recording::ChooseAccount() {
  const uint32_t accounts = agent_->accounts();
  if (accounts == 0) {
    if (active_.empty()) return std::optional<uint32_t>();
    return absl::FailedPreconditionError(
        absl::StrCat("another capture is recording it, and its agent, release ", agent_->release(),
                     ", serves only one at a time: try again later, or restart the job with a "
                     "newer planetrace"));
  }
  std::erase_if(unanswered_stops_, [this](const auto& entry) {
    return agent_->TakeAnswer(abi::MessageType::kStopped, entry.second).has_value();
  });
  for (uint32_t tries = 0; tries < accounts; ++tries) {
    const uint32_t index = next_account_++ % accounts;
    const auto has_it = [index](const Subscription& one) { return one.account_index() == index; };
    if (!unanswered_stops_.contains(index) && absl::c_none_of(active_, has_it)) {
      return std::optional(index);
    }
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("it is in ", accounts, " captures already: try again when one has ended"));
}

absl::Status Recording::Admit(Subscription& subscription) {
  if (const v1::Process process = agent_->Describe(); process.status() == kFailed) {
    return absl::FailedPreconditionError(process.reason());
  }
  ASSIGN_OR_RETURN(const std::optional<uint32_t> account, ChooseAccount());
  const SubscriptionRequest& request = subscription.request();
  const bool sizes_buffer = buffer_ == nullptr || (buffer_->is_resizable() && AllWriteLittle());
  if (buffer_ == nullptr) {
    RETURN_IF_ERROR(OpenBuffer(request));
  } else if (sizes_buffer && !request.writes_little) {
    ResizeBuffer(std::max<uint64_t>(ShareFor(request), buffer_->allowed_bytes()));
    if (!request.is_latecomer) buffer_->Populate(buffer_->bytes());
  }
  for (const Subscription& earlier : active_) subscription.InheritLosses(earlier);
  subscription.SendPrepare(++last_serial_, *buffer_, account, buffer_->TakeFd(), sizes_buffer);
  return absl::OkStatus();
}

bool Recording::HasBriefSubscription() const {
  return absl::c_any_of(active_, [](const Subscription& one) { return one.request().is_brief; });
}

// CUPTI is shut down when its last user stops, and so is the buffer of an agent without accounts. A
// newcomer that needs one of them then waits the moment that this takes, and gets a fresh one.
// It also waits for the small buffer of a brief subscription to go, and later brief ones wait too.
bool Recording::MustWait(const SubscriptionRequest& request) const {
  const auto is_lasting = [](const Subscription& one) { return !one.request().is_brief; };
  if (has_brief_buffer_ && absl::c_any_of(waiting_, is_lasting)) return true;
  const auto is_shutting_down = [this](uint16_t tracers) {
    bool is_in_use = false;
    for (const Subscription& other : active_) {
      if (!other.request().selection.Has(tracers)) continue;
      if (!other.has_sent_stop()) return false;
      is_in_use = true;
    }
    return is_in_use;
  };
  return (agent_->accounts() == 0 && is_shutting_down(0)) ||
         (request.selection.Has(Selection::kCupti) && is_shutting_down(Selection::kCupti));
}

void Recording::AdmitWaiting() {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto subscription = next++;
    if (MustWait(subscription->request())) continue;
    if (const absl::Status admitted = Admit(*subscription); !admitted.ok()) {
      subscription->Refuse(MessageOf(admitted));
      subscription->request().subscriber->OnProgress(Subscriber::Stage::kFinished,
                                                     subscription->Outcome(scale, ""));
      waiting_.erase(subscription);
    } else {
      active_.splice(active_.end(), waiting_, subscription);
      UpdateSelections();
    }
  }
}

void Recording::FollowWindows() {
  for (Subscription& one : active_) {
    if (one.IsDueToStop(now_ns)) one.SendStop(now_ns);
  }
  AdmitWaiting();
  for (Subscription& one : active_) one.Follow(now_ns, scale);
  if (waiting_.empty() && unanswered_hello_) {
    agent_->Send(abi::Message(abi::MessageType::kIdle, *unanswered_hello_));
    unanswered_hello_.reset();
  }
}

void Recording::UpdateSelections() {
  std::vector<Selection> selections;
  for (const Subscription& one : active_) selections.push_back(one.request().selection);
  converter_->SetSelections(selections);
}

void Recording::Deliver(ConvertedChunk converted) {
  std::vector<std::pair<Slice, Subscription*>> takers;
  for (Subscription& one : active_) {
    if (!one.is_following()) continue;
    if (const auto slice = Slice::For(converted, one.request().selection, one.window())) {
      takers.emplace_back(*slice, &one);
    }
  }
  // One copy at a time, for all who get the same rows.
  while (!takers.empty()) {
    const Slice slice = takers.back().first;
    const bool is_whole = slice.IsAllOf(converted);
    Chunk copy = is_whole ? Chunk() : slice.CopyFrom(converted.chunk);
    SharedChunk shared(is_whole ? converted.chunk : copy, agent_->id());
    std::erase_if(takers, [&](const auto& taker) {
      if (taker.first == slice) taker.second->Take(shared);
      return taker.first == slice;
    });
  }
}

void Recording::Count(Irregularity kind, Selection needs, std::optional<Span> span) {
  for (Subscription& one : active_) one.Count(kind, needs, span, now_ns);
}

SharedBuffer::Drained Recording::Drain() {
  if (!corruption_.empty()) return {};
  abi::Header& header = buffer_->untrusted_header();
  // Read before the pass, which therefore takes every record that has one of the retired names.
  const uint32_t names_retired = header.names_retired;
  if (header.free_chunks <= 0) first_full_ns_ = std::min(first_full_ns_, now_ns);
  const auto drained = buffer_->Drain([&](const SharedBuffer::Piece& piece) {
    // These are read after the copy, so they were set before any record in it that needs them.
    if (header.expects_gpu_work != 0) converter_->ExpectGpuWork();
    collectives_since_ns = kNeverNs;
    for (Subscription& one : active_) {
      collectives_since_ns = std::min(collectives_since_ns, one.StartedNs(scale));
    }
    if (collectives_since_ns == kNeverNs) collectives_since_ns = 0;

    RETURN_IF_ERROR(converter_->Add(piece.writer, piece.thread_id, piece.records));
    if (piece.is_last) converter_->EndWriter(piece.writer);
    return absl::OkStatus();
  });
  ReadClock();
  converter_->EndRound();
  if (names_retired != names_released_) {
    converter_->ForgetNames(names_retired - 1);
    header.names_released = names_released_ = names_retired;
  }
  if (!drained.ok()) corruption_ = MessageOf(drained.status());
  return drained.value_or(SharedBuffer::Drained());
}

void Recording::ConcludeThoseOver() {
  std::vector<Subscription*> over;
  for (Subscription& one : active_) {
    if (one.PollForEnd(now_ns) || !corruption_.empty()) over.push_back(&one);
  }
  if (departed_ns_ == kNeverNs && agent_->departure() != Agent::Departure::kNone) {
    ReadClock();  // Since the last reading, the process may have written more and then ended.
    departed_ns_ = now_ns;
  }
  if (over.empty()) return;

  // The agent has flushed CUPTI only for those that wanted it. Other subscribers' kernels must go
  // on waiting for their launch calls.
  int64_t flushed_until_ns = 0;
  for (Subscription* one : over) {
    if (!one->has_sent_stop()) one->SendStop(now_ns);
    if (one->request().selection.Has(Selection::kCupti) && one->has_sent_start()) {
      flushed_until_ns = std::max(flushed_until_ns, std::min(one->window().stop_ns, now_ns));
    }
  }
  // The job may still be writing ends, so one pass can find a chunk before the one that it follows.
  bool has_stranded_chunks = true;
  for (int pass = 0; pass < kLastPasses; ++pass) has_stranded_chunks &= Drain().has_stranded_chunks;
  const bool is_the_end = over.size() == active_.size();
  if (is_the_end && has_stranded_chunks) corruption_ = "chunks out of sequence";
  if (is_the_end || departed_ns_ != kNeverNs) {
    converter_->Finish(std::min(departed_ns_, now_ns));
  } else {
    converter_->Settle(flushed_until_ns);
  }

  std::vector<std::pair<Subscriber*, v1::Process>> outcomes;
  for (Subscription* one : over) {
    one->TakeLast(*converter_, first_full_ns_);
    outcomes.emplace_back(one->request().subscriber, one->Outcome(scale, corruption_));
    if (const auto index = one->account_index(); index && !one->agent_has_stopped()) {
      unanswered_stops_[*index] = one->serial();
    }
  }
  active_.remove_if([&](const Subscription& one) { return absl::c_linear_search(over, &one); });
  // Before anyone hears of the end, so that their next capture finds the memory free.
  active_.empty() ? CloseBuffer() : UpdateSelections();
  if (!active_.empty() && buffer_->is_resizable() && AllWriteLittle()) {
    ResizeBuffer(context_.budget.StandingShare());
    first_full_ns_ = kNeverNs;
  }
  for (auto& [subscriber, outcome] : outcomes) {
    subscriber->OnProgress(Subscriber::Stage::kFinished, std::move(outcome));
  }
}

void Recording::Flush() {
  converter_->Flush();
  for (const Subscription& one : active_) {
    if (!one.request().sees_open_events) continue;
    const Slice slice{one.request().selection, one.window()};
    one.request().subscriber->SeeOpenEvents(agent_->id(),
                                            slice.CopyFrom(converter_->OpenEvents().chunk));
  }
  if (AllWriteLittle()) GrowBufferForThreads();
  next_flush_ns_ = now_ns + (AllWriteLittle() ? kStandingFlushNs : kFlushNs);
}

Pause Recording::PauseAfter(SharedBuffer::Drained drained) {
  if (drained.pieces >= kPiecesWorthNoPause && drained.freed_chunks > 0) {
    return {absl::ZeroDuration()};
  }
  // A thread that finds no chunk free rings for every event that it drops, so the doorbell is not
  // set again at once. And an agent without accounts never rings.
  const bool was_just_set = now_ns - doorbell_set_ns_ < absl::ToInt64Nanoseconds(kDrainPause);
  if (drained.freed_chunks > 0) {
    const bool is_quick = now_ns - std::exchange(chunk_freed_ns_, now_ns) < kQuickChunksNs;
    if (is_quick && !AllWriteLittle()) busy_until_ns_ = now_ns + kBusyForNs;
  }
  if (now_ns < busy_until_ns_ || was_just_set || agent_->accounts() == 0 ||
      !buffer_->is_populated() || HasBriefSubscription()) {
    return {std::min(kDrainPause, UntilNextDue())};
  }
  doorbell_set_ns_ = now_ns;
  return {UntilNextDue(), &buffer_->untrusted_header().doorbell};
}

absl::Duration Recording::UntilNextDue() const {
  int64_t due_ns = next_flush_ns_;
  for (const Subscription& one : active_) due_ns = std::min(due_ns, one.NextDueNs(now_ns));
  return absl::Nanoseconds(due_ns - now_ns);
}

Pause Recording::Step() {
  {
    const absl::MutexLock lock(&mutex_);
    if (!is_gathering_) {
      for (const auto& request : std::exchange(requests_, {}))
        waiting_.emplace_back(*agent_, request);
      if (new_hello_) unanswered_hello_ = std::exchange(new_hello_, std::nullopt);
    }
    const bool is_idle = !unanswered_hello_ && waiting_.empty() && active_.empty();
    has_work_ = !is_idle || !requests_.empty() || new_hello_.has_value();
    if (is_idle) return {};
  }
  ReadClock();
  FollowWindows();
  if (active_.empty()) return {absl::ZeroDuration()};

  buffer_->untrusted_header().heartbeat.fetch_add(1, std::memory_order_relaxed);
  const SharedBuffer::Drained drained = Drain();
  if (!has_brief_buffer_) buffer_->Populate(kPopulatedEachRound);
  if (HasBriefSubscription()) converter_->FlushSamples();
  const size_t active_before = active_.size();
  ConcludeThoseOver();
  if (active_.size() < active_before) return {absl::ZeroDuration()};

  if (now_ns >= next_flush_ns_) Flush();
  if (now_ns >= next_report_ns_) {
    for (Subscription& one : active_) one.ReportProgress(scale);
    next_report_ns_ = now_ns + kReportNs;
  }
  return PauseAfter(drained);
}

}  // namespace planetrace
