#include "server/counters/counter_sampler.h"

#include <atomic>
#include <thread>

#include "absl/strings/str_cat.h"
#include "proto/xplane/vocabulary.h"
#include "server/counters/gpu_counters.h"
#include "server/counters/machine_counters.h"
#include "tracer/abi/ticks.h"

namespace planetrace {
namespace {

constexpr absl::Duration kEndPatience = absl::Milliseconds(100);
// Whatever the pace, a source takes at most 1/50 of a core.
constexpr int kPausePerCpuTime = 50;
// One costly sample leaves no gap: it is paid for with what this many cheap ones have saved.
constexpr int kSavedPeriods = 10;
constexpr int64_t kStuckNs = 1000 * kNsPerMs;
constexpr size_t kMaxBusyCards = 1024;
// Each capture can leave a stuck thread behind.
constexpr int kMaxAbandonedThreads = 64;

std::atomic<int> abandoned_threads = 0;

absl::Duration ThreadCpuTime() {
  return absl::Nanoseconds(abi::ReadClockNs(CLOCK_THREAD_CPUTIME_ID));
}

}  // namespace

std::vector<CounterSource> CounterSourcesUnder(const std::filesystem::path& root) {
  return {{"process", [root] { return NewProcessCollector(root); }},
          {"network", [root] { return NewNetworkCollector(root); }},
          {"GPU", NewGpuCollector, absl::Milliseconds(10)}};
}

// All that the sources' threads share with the sampler, which they may outlive.
struct CounterSampler::Exchange {
  explicit Exchange(CounterPace pace) : pace(pace) {}

  int64_t NowNs() const { return abi::ReadClockNs(CLOCK_MONOTONIC) + clock_offset_ns; }
  void SetNow(int64_t now_ns) { clock_offset_ns = now_ns - abi::ReadClockNs(CLOCK_MONOTONIC); }

  const CounterPace pace;
  std::atomic<int64_t> clock_offset_ns = 0;

  absl::Mutex mutex;  // Never held while a source is called.
  absl::CondVar changed;
  bool is_ending = false;
  bool is_abandoned = false;
  Window window;
  std::vector<SampledProcess> processes;
  std::vector<std::pair<int64_t, std::vector<Readings>>> rounds;
  std::vector<int64_t> called_ns;  // For each source, when the call that it is in began.
  int threads = 0;
};

CounterSampler::CounterSampler(int64_t now_ns, std::vector<CounterSource> sources,
                               ChunkDelivery deliver, CounterPace pace)
    : exchange_(std::make_shared<Exchange>(pace)), planes_(std::move(deliver)) {
  exchange_->SetNow(now_ns);
  exchange_->called_ns.assign(sources.size(), now_ns);
  const absl::MutexLock lock(&exchange_->mutex);
  for (size_t index = 0; index < sources.size(); ++index) {
    names_.push_back(sources[index].name);
    if (abandoned_threads >= kMaxAbandonedThreads) continue;
    ++exchange_->threads;
    std::thread([exchange = exchange_, source = std::move(sources[index]), index] {
      Sample(*exchange, source, index);
      const absl::MutexLock lock(&exchange->mutex);
      exchange->called_ns[index] = kNeverNs;
      --exchange->threads;
      if (exchange->is_abandoned) --abandoned_threads;
    }).detach();
  }
}

CounterSampler::~CounterSampler() {
  const absl::MutexLock lock(&exchange_->mutex);
  exchange_->is_ending = exchange_->is_abandoned = true;
  abandoned_threads += exchange_->threads;
  exchange_->changed.SignalAll();
}

void CounterSampler::Sample(Exchange& exchange, const CounterSource& source, size_t index) {
  const std::unique_ptr<Collector> collector = source.open();
  if (collector == nullptr) return;
  const absl::MutexLock lock(&exchange.mutex);
  exchange.called_ns[index] = kNeverNs;
  const absl::Duration period = exchange.pace.sample_period;
  const int64_t period_ns = absl::ToInt64Nanoseconds(period);
  const int64_t pause_per_cpu_time =
      std::max<int64_t>(kPausePerCpuTime, period / source.cpu_per_sample);
  int64_t paid_until_ns = 0;
  for (int64_t next_ns = 0; !exchange.is_ending;) {
    const int64_t began_ns = exchange.NowNs();
    const bool has_nothing = exchange.processes.empty() || began_ns > exchange.window.stop_ns;
    const int64_t due_ns = has_nothing ? kNeverNs : std::max(next_ns, exchange.window.start_ns);
    if (began_ns < due_ns) {
      exchange.changed.WaitWithTimeout(&exchange.mutex, absl::Nanoseconds(due_ns - began_ns));
      continue;
    }
    const std::vector<SampledProcess> processes = exchange.processes;
    exchange.called_ns[index] = began_ns;
    exchange.mutex.Unlock();
    const absl::Duration cpu_time = ThreadCpuTime();
    std::vector<Readings> readings = collector->Collect(processes);
    const int64_t ended_ns = exchange.NowNs();
    paid_until_ns = std::max(paid_until_ns, ended_ns - kSavedPeriods * period_ns) +
                    pause_per_cpu_time * absl::ToInt64Nanoseconds(ThreadCpuTime() - cpu_time);
    next_ns = std::max(ended_ns + period_ns, paid_until_ns);
    exchange.mutex.Lock();
    exchange.called_ns[index] = kNeverNs;
    exchange.rounds.emplace_back(ended_ns, std::move(readings));
  }
}

void CounterSampler::Update(int64_t now_ns, Window window, std::vector<SampledProcess> processes) {
  exchange_->SetNow(now_ns);
  {
    const absl::MutexLock lock(&exchange_->mutex);
    if (exchange_->window != window || exchange_->processes.empty()) exchange_->changed.SignalAll();
    exchange_->window = window;
    exchange_->processes = std::move(processes);
  }
  TakeRounds();
  if (now_ns >= next_flush_ns_) Deliver(now_ns, exchange_->pace.traced_work_patience);
}

void CounterSampler::Flush(int64_t now_ns) {
  TakeRounds();
  Deliver(now_ns, absl::ZeroDuration());
}

void CounterSampler::TakeRounds() {
  decltype(Exchange::rounds) rounds;
  Window window;
  {
    const absl::MutexLock lock(&exchange_->mutex);
    window = exchange_->window;
    rounds.swap(exchange_->rounds);
  }
  for (const auto& [time_ns, round] : rounds) {
    if (time_ns > window.stop_ns) continue;
    for (const Readings& readings : round) planes_.Add(time_ns, readings);
  }
}

void CounterSampler::Deliver(int64_t now_ns, absl::Duration traced_work_patience) {
  next_flush_ns_ = now_ns + absl::ToInt64Nanoseconds(exchange_->pace.flush_period);
  std::set<std::string> busy_uuids;
  {
    const absl::MutexLock lock(&mutex_);
    busy_uuids = busy_uuids_;
  }
  planes_.Flush(now_ns, busy_uuids, absl::ToInt64Nanoseconds(traced_work_patience));
}

std::vector<std::string> CounterSampler::Finish(Window window) {
  Update(exchange_->NowNs(), window, {});
  Flush(exchange_->NowNs());
  // So that as a rule no thread is inside NVML when the daemon exits.
  const auto all_ended = [this] { return exchange_->threads == 0; };
  const absl::MutexLock lock(&exchange_->mutex);
  exchange_->is_ending = true;
  exchange_->changed.SignalAll();
  exchange_->mutex.AwaitWithTimeout(absl::Condition(&all_ended), kEndPatience);
  std::vector<std::string> notes;
  for (size_t index = 0; index < names_.size(); ++index) {
    if (exchange_->NowNs() - exchange_->called_ns[index] < kStuckNs) continue;
    notes.push_back(
        absl::StrCat("the ", names_[index], " counters are incomplete, since reading them hangs"));
  }
  return notes;
}

void CounterSampler::Notice(const Chunk& chunk) {
  for (const Stat& plane_stat : chunk.plane_stats) {
    const NamedStat named = chunk.Resolve(plane_stat);
    if (named.key != stat::kGpuUuid) continue;
    const absl::MutexLock lock(&mutex_);
    if (busy_uuids_.size() < kMaxBusyCards) busy_uuids_.emplace(named.value.text);
  }
}

}  // namespace planetrace
