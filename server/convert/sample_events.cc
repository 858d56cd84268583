#include "server/convert/sample_events.h"

#include <cstring>

#include "proto/xplane/vocabulary.h"
#include "server/stacks/record_parts.h"
#include "server/stacks/system_calls.h"

namespace planetrace {
namespace {

constexpr Selection kSampleNeeds{.tracers = Selection::kSamples};
constexpr int64_t kSampleChunkNs = 10'000 * kNsPerMs;
// After a longer gap the process was stopped or frozen, and one sample says nothing of all that
// time.
constexpr int64_t kLongestTickNs = 1000 * kNsPerMs;
// Together these keep a job that writes nonsense from taking more than about 100 MiB.
constexpr size_t kMaxSampledThreads = 1 << 16;
constexpr size_t kMaxSampledFrames = 1 << 22;
// A tick of 32 bytes makes the daemon visit every thread, so a buffer full of ticks could keep it
// busy for hours. Each thread and frame is charged this much time, and the charges may run only so
// far ahead of the clock.
constexpr int64_t kChargeOfVisitNs = 50;
constexpr int64_t kMostWorkAheadNs = 1000 * kNsPerMs;
// Other events of a thread that has ended may still be on their way, and need its name.
constexpr int64_t kNameOutlivesThreadNs = 60'000 * kNsPerMs;

std::optional<Sample> SampleOf(const abi::ThreadSample& raw) {
  switch (raw.activity) {
    case abi::Activity::kRunning:
      return Sample{.activity = ThreadActivity::kRunning};
    case abi::Activity::kWaitingForCore:
      return Sample{.activity = ThreadActivity::kWaitingForCore};
    case abi::Activity::kWaitingForGil:
      return Sample{.activity = ThreadActivity::kWaitingForGil, .gil_holder = raw.gil_holder};
    case abi::Activity::kBlocked:
      return Sample{.activity = ThreadActivity::kBlocked,
                    .system_call = SystemCallName(raw.system_call)};
    default:
      return std::nullopt;
  }
}

}  // namespace

SampleEvents::SampleEvents(PlaneOutput& output, ThreadNames& thread_names, FileSource files)
    : output_(output),
      thread_names_(thread_names),
      unwinding_(std::move(files)),
      builder_(output, kHostPlane) {}

bool SampleEvents::Add(uint32_t writer, const abi::RecordHead& head, absl::string_view record) {
  // Writers are read one after another, so a sampler's last records may come after its successor's
  // first.
  if (head.type == abi::RecordType::kSamplerStart && writer >= writer_) Restart(writer);
  if (writer != writer_) return true;
  if (!unwinding_.Push(head.type, record)) return false;
  ConvertUnwound(/*may_wait=*/false);
  return std::exchange(is_sound_, true);
}

void SampleEvents::ConvertUnwound(bool may_wait) {
  while (const std::optional<UnwindQueue::Item> item = unwinding_.Pop(may_wait)) {
    is_sound_ &= Convert(*item);
  }
}

bool SampleEvents::Convert(const UnwindQueue::Item& item) {
  const absl::string_view record = item.record;
  switch (item.type) {
    case abi::RecordType::kPythonFunction:
      return resolver_.AddFunction(record);
    case abi::RecordType::kThreadSample:
      return AddThreadSample(record, item.native);
    case abi::RecordType::kSampledThreadName:
      return AddThreadName(record);
    case abi::RecordType::kSampleTick:
      return AddTick(record);
    default:
      return true;
  }
}

void SampleEvents::Restart(uint32_t writer) {
  ConvertUnwound(/*may_wait=*/true);
  for (auto& [id, thread] : threads_) Close(id, thread);
  threads_.clear();
  frame_count_ = 0;
  last_tick_ns_.reset();
  resolver_.ForgetFunctions();
  writer_ = writer;
}

bool SampleEvents::AddThreadSample(absl::string_view record,
                                   const std::optional<UnwoundStack>& native) {
  abi::ThreadSample raw;
  if (!TakePart(record, raw)) return false;
  std::optional<std::vector<ResolvedFrame>> frames = resolver_.Resolve(raw, record, native);
  if (!frames) return false;
  Thread& thread = threads_[raw.thread_id];
  frame_count_ -= thread.frames.size();
  if (raw.activity == abi::Activity::kEnded) {
    Close(raw.thread_id, thread);
    threads_.erase(raw.thread_id);
    if (ended_.size() < kMaxSampledThreads) ended_.push_back({raw.thread_id, output_.now_ns});
    return true;
  }
  thread.latest = SampleOf(raw);
  if (thread.frames != *frames) thread.stack.reset();
  thread.frames = *std::move(frames);
  frame_count_ += thread.frames.size();
  return threads_.size() <= kMaxSampledThreads && frame_count_ <= kMaxSampledFrames;
}

bool SampleEvents::AddThreadName(absl::string_view record) {
  abi::SampledThreadName raw;
  if (!TakePart(record, raw) || raw.name_bytes > record.size()) return false;
  thread_names_.Set(raw.thread_id, record.substr(0, raw.name_bytes), raw.is_deliberate != 0);
  thread_names_.Keep(raw.thread_id);
  return true;
}

bool SampleEvents::AddTick(absl::string_view record) {
  abi::SampleTick tick;
  if (!TakePart(record, tick)) return false;
  const int64_t now_ns = output_.scale.NsOf(tick.head.ticks) - int64_t{tick.late_us} * 1000;
  const int64_t before_ns = last_tick_ns_.value_or(now_ns - kLongestTickNs - 1);
  if (now_ns <= before_ns) return true;
  last_tick_ns_ = now_ns;

  Span span{before_ns, now_ns};
  if (tick.missed != 0 || now_ns - before_ns > kLongestTickNs) {
    span.start_ns = std::max(before_ns, now_ns - int64_t{tick.period_us} * 1000);
  }
  if (tick.missed != 0) {
    output_.Count(Irregularity::kMissedTicks, kSampleNeeds, Span{before_ns, span.start_ns});
  }
  size_t visits = threads_.size();
  for (auto& [id, thread] : threads_) {
    if (thread.latest) {
      if (!thread.stack) visits += thread.frames.size();
      Extend(id, thread, span);
    } else {
      output_.Count(Irregularity::kTornSample, kSampleNeeds, span);
    }
    if (builder_.IsFull() || stacks_.bytes() >= ChunkBuilder::kMaxTableBytes) Deliver();
  }
  return Spend(visits);
}

// False if the job asks for far more work than any sampler does.
bool SampleEvents::Spend(size_t visits) {
  work_paid_until_ns_ = std::max(work_paid_until_ns_, output_.now_ns) +
                        static_cast<int64_t>(visits) * kChargeOfVisitNs;
  return work_paid_until_ns_ - output_.now_ns <= kMostWorkAheadNs;
}

// Otherwise a job that keeps starting threads would grow the names, and a thread would inherit the
// name of an earlier one with its id.
void SampleEvents::ForgetNamesOfEnded() {
  while (!ended_.empty() && output_.now_ns - ended_.front().ended_ns > kNameOutlivesThreadNs) {
    if (!threads_.contains(ended_.front().id)) thread_names_.Forget(ended_.front().id);
    ended_.pop_front();
  }
}

void SampleEvents::Extend(uint32_t thread_id, Thread& thread, Span span) {
  chunk_begun_ns_ = std::min(chunk_begun_ns_, output_.now_ns);
  if (!thread.stack) {
    thread.stack = 0;
    for (const ResolvedFrame& frame : thread.frames) {
      thread.stack = stacks_.Push(*thread.stack, frame.View());
    }
  }
  Sample sample = *thread.latest;
  sample.stack = *thread.stack;
  if (thread.open && thread.open->span.end_ns == span.start_ns) {
    sample.count = thread.open->sample.count;
    if (sample == thread.open->sample) {
      ++thread.open->sample.count;
      thread.open->span.end_ns = span.end_ns;
      return;
    }
    sample.count = 1;
  }
  Close(thread_id, thread);
  thread.open = {sample, span};
}

void SampleEvents::Close(uint32_t thread_id, Thread& thread) {
  if (!thread.open) return;
  const auto [sample, span] = *std::exchange(thread.open, std::nullopt);
  const uint32_t run = builder_.RunOf(thread_id, LineKind::kSamples);
  builder_.Place(run, builder_.MakeRow(NameOf(sample.activity), StatsOf(sample)), span,
                 kSampleNeeds);
}

void SampleEvents::FlushIfOld() {
  ConvertUnwound(/*may_wait=*/false);
  if (output_.now_ns - chunk_begun_ns_ >= kSampleChunkNs) Deliver();
}

void SampleEvents::FlushReady() {
  ConvertUnwound(/*may_wait=*/false);
  Deliver();
}

void SampleEvents::Flush() {
  ConvertUnwound(/*may_wait=*/true);
  Deliver();
}

void SampleEvents::Deliver() {
  if (std::exchange(chunk_begun_ns_, kNeverNs) == kNeverNs) return;
  for (auto& [id, thread] : threads_) {
    Close(id, thread);
    thread.stack.reset();
  }
  ConvertedChunk converted = builder_.Finish();
  converted.chunk.stacks = stacks_.Finish();
  thread_names_.Apply(converted.chunk);
  output_.Deliver(std::move(converted));
  ForgetNamesOfEnded();
}

}  // namespace planetrace
