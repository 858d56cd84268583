#include "server/counters/counter_sampler.h"

#include <atomic>
#include <thread>

#include "absl/strings/str_cat.h"
#include "proto/xplane/vocabulary.h"
#include "server/counters/gpu_counters.h"
#include "server/counters/gpu_faults.h"
#include "server/counters/machine_counters.h"
#include "server/counters/machine_faults.h"
#include "tracer/abi/ticks.h"

namespace planetrace {
namespace {

constexpr absl::Duration kEndPatience = absl::Milliseconds(250);
// Whatever the pace, a source takes at most 1/50 of a core.
constexpr int kPausePerCpuTime = 50;
// One costly sample leaves no gap: it is paid for with what this many cheap ones have saved.
constexpr int kSavedPeriods = 10;
// A source is closed when there has been no process for this long, and opened again for the next.
constexpr int64_t kLingerNs = 10'000 * kNsPerMs;
// The GPU's driver may be loaded after the daemon has started.
constexpr int64_t kReopenNs = 60'000 * kNsPerMs;
// A fault that lasts is delivered in pieces of this length, so a daemon that dies loses little.
constexpr int64_t kFaultPieceNs = 10'000 * kNsPerMs;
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
          {.name = "GPU",
           .open = NewGpuCollector,
           .cpu_per_sample = absl::Milliseconds(10),
           .has_faults = true},
          {.name = "kernel fault",
           .open = [root] { return NewKernelFaultCollector(root); },
           .has_faults = true},
          // Each counter of these two is a request to a device's firmware.
          {.name = "GPU error",
           .open = NewGpuErrorCollector,
           .min_period = absl::Seconds(1),
           .has_faults = true},
          {.name = "InfiniBand error",
           .open = [root] { return NewInfinibandFaultCollector(root); },
           .min_period = absl::Seconds(1),
           .has_faults = true}};
}

// All that the sources' threads share with the sampler, which they may outlive.
struct CounterSampler::Exchange {
  struct Round {
    int64_t time_ns = 0;
    bool follows_gap = false;  // It is the first since its source was opened.
    std::vector<Readings> readings;
  };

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
  std::vector<Round> rounds;
  std::vector<int64_t> called_ns;  // For each source, when the call that it is in began.
  int threads = 0;
};

// Opens one source, reads it at its pace, and closes it while there is no process.
class CounterSampler::SourceThread {
 public:
  SourceThread(Exchange& exchange, const CounterSource& source, size_t index)
      : exchange_(exchange),
        source_(source),
        index_(index),
        period_(std::max(exchange.pace.sample_period, source.min_period)) {}

  void Run() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const absl::MutexLock lock(&exchange_.mutex);
    Open();  // Ahead of the window, since NVML can take seconds.
    while (!exchange_.is_ending) {
      const int64_t now_ns = exchange_.NowNs();
      const bool has_processes = !exchange_.processes.empty();
      if (has_processes) close_ns_ = now_ns + kLingerNs;
      const bool is_closing = !has_processes && collector_ != nullptr;
      if (is_closing && now_ns >= close_ns_) {
        Close();
      } else if (const int64_t due_ns = DueNs(now_ns); now_ns < due_ns) {
        const int64_t wake_ns = is_closing ? std::min(due_ns, close_ns_) : due_ns;
        exchange_.changed.WaitWithTimeout(&exchange_.mutex, absl::Nanoseconds(wake_ns - now_ns));
        if (has_processes) close_ns_ = exchange_.NowNs() + kLingerNs;
      } else if (collector_ == nullptr) {
        Open();
      } else {
        Read();
      }
    }
    if (OwesLastRound() && !exchange_.is_abandoned) Read();
    Close();
  }

 private:
  bool OwesLastRound() const {
    return source_.has_faults && read_ns_ && *read_ns_ <= exchange_.window.stop_ns;
  }

  int64_t DueNs(int64_t now_ns) const {
    const Window window = exchange_.window;
    if (OwesLastRound()) return std::min(next_ns_, window.stop_ns + 1);
    if (exchange_.processes.empty() || now_ns > window.stop_ns) return kNeverNs;
    return std::max(next_ns_, window.start_ns);
  }

  // Lets go of the mutex meanwhile.
  template <typename Function>
  void CallSource(Function function) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    exchange_.called_ns[index_] = exchange_.NowNs();
    exchange_.mutex.Unlock();
    function();
    exchange_.mutex.Lock();
    exchange_.called_ns[index_] = kNeverNs;
  }

  void Open() {
    CallSource([this] { collector_ = source_.open(); });
    next_ns_ = collector_ == nullptr ? exchange_.NowNs() + kReopenNs : 0;
    close_ns_ = exchange_.NowNs() + kLingerNs;
  }

  void Close() {
    CallSource([this] { collector_.reset(); });
    read_ns_.reset();
    next_ns_ = 0;
  }

  void Read() {
    const std::vector<SampledProcess> processes = exchange_.processes;
    Exchange::Round round{.follows_gap = !read_ns_};
    read_ns_ = exchange_.NowNs();
    const absl::Duration cpu_time = ThreadCpuTime();
    CallSource([&] {
      round.readings = collector_->Collect(processes);
      round.time_ns = exchange_.NowNs();
    });
    const int64_t period_ns = absl::ToInt64Nanoseconds(period_);
    const int64_t pause_per_cpu_time =
        std::max<int64_t>(kPausePerCpuTime, period_ / source_.cpu_per_sample);
    paid_until_ns_ = std::max(paid_until_ns_, round.time_ns - kSavedPeriods * period_ns) +
                     pause_per_cpu_time * absl::ToInt64Nanoseconds(ThreadCpuTime() - cpu_time);
    next_ns_ = std::max(round.time_ns + period_ns, paid_until_ns_);
    exchange_.rounds.push_back(std::move(round));
  }

  Exchange& exchange_;
  const CounterSource& source_;
  const size_t index_;
  const absl::Duration period_;
  std::unique_ptr<Collector> collector_;
  std::optional<int64_t> read_ns_;  // When the last round began, if the open source has had one.
  int64_t next_ns_ = 0;             // When to read next, or to try again to open.
  int64_t close_ns_ = 0;
  int64_t paid_until_ns_ = 0;  // When the CPU time used so far will be within the source's share.
};

CounterSampler::CounterSampler(int64_t now_ns, std::vector<CounterSource> sources,
                               ChunkDelivery deliver, CounterPace pace)
    : exchange_(std::make_shared<Exchange>(pace)),
      planes_(deliver, pace.cards_go_to_holders),
      faults_(std::move(deliver)) {
  exchange_->SetNow(now_ns);
  exchange_->called_ns.assign(sources.size(), now_ns);
  const absl::MutexLock lock(&exchange_->mutex);
  for (size_t index = 0; index < sources.size(); ++index) {
    names_.push_back(sources[index].name);
    if (abandoned_threads >= kMaxAbandonedThreads) continue;
    ++exchange_->threads;
    std::thread([exchange = exchange_, source = std::move(sources[index]), index] {
      SourceThread(*exchange, source, index).Run();
      const absl::MutexLock lock(&exchange->mutex);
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

void CounterSampler::Update(int64_t now_ns, Window window, std::vector<SampledProcess> processes) {
  exchange_->SetNow(now_ns);
  {
    const absl::MutexLock lock(&exchange_->mutex);
    if (exchange_->window != window || exchange_->processes.empty() != processes.empty()) {
      exchange_->changed.SignalAll();
    }
    exchange_->window = window;
    exchange_->processes = std::move(processes);
  }
  TakeRounds();
  if (now_ns >= next_flush_ns_) Deliver(now_ns, /*delivers_all=*/false);
}

void CounterSampler::Flush(int64_t now_ns) {
  TakeRounds();
  Deliver(now_ns, /*delivers_all=*/true);
}

void CounterSampler::TakeRounds() {
  decltype(Exchange::rounds) rounds;
  Window window;
  {
    const absl::MutexLock lock(&exchange_->mutex);
    window = exchange_->window;
    rounds.swap(exchange_->rounds);
  }
  for (const Exchange::Round& round : rounds) {
    // The last round ends after the window, but what it finds has happened in it.
    const int64_t fault_ns = std::min(round.time_ns, window.stop_ns);
    for (const Readings& readings : round.readings) {
      if (round.time_ns <= window.stop_ns) planes_.Add(round.time_ns, readings);
      faults_.Add(fault_ns, readings, round.follows_gap);
    }
  }
}

void CounterSampler::Deliver(int64_t now_ns, bool delivers_all) {
  next_flush_ns_ = now_ns + absl::ToInt64Nanoseconds(exchange_->pace.flush_period);
  std::set<std::string> busy_uuids;
  {
    const absl::MutexLock lock(&mutex_);
    busy_uuids = busy_uuids_;
  }
  const int64_t patience_ns = absl::ToInt64Nanoseconds(exchange_->pace.traced_work_patience);
  planes_.Flush(now_ns, busy_uuids, delivers_all ? 0 : patience_ns);
  faults_.Flush(now_ns, busy_uuids, delivers_all ? 0 : kFaultPieceNs);
}

std::vector<std::string> CounterSampler::Finish(Window window) {
  std::vector<std::string> notes;
  {
    // For the last round, and so that as a rule no thread is inside NVML when the daemon exits.
    const auto all_ended = [this] { return exchange_->threads == 0; };
    const absl::MutexLock lock(&exchange_->mutex);
    exchange_->window = window;
    exchange_->is_ending = true;
    exchange_->changed.SignalAll();
    exchange_->mutex.AwaitWithTimeout(absl::Condition(&all_ended), kEndPatience);
    for (size_t index = 0; index < names_.size(); ++index) {
      if (exchange_->NowNs() - exchange_->called_ns[index] < kStuckNs) continue;
      notes.push_back(absl::StrCat("the ", names_[index],
                                   " counters are incomplete, since reading them hangs"));
    }
  }
  Flush(exchange_->NowNs());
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
