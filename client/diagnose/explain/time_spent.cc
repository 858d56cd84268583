#include "client/diagnose/explain/time_spent.h"

#include <cmath>
#include <numeric>

namespace planetrace::report::explain {
namespace {

// An excess must be this many standard errors. Many functions are tried, so 2 would not do.
constexpr double kMinErrors = 3;

bool IsWork(State state) { return state < State::kCore; }

// The times in which a process has a collective under way.
class Meetings {
 public:
  explicit Meetings(const ProcessProfile& process) {
    for (const Collective& item : process.collectives) Add(item);
    Add(process.OldestOpen());
  }

  // Each sample of a row was taken at the end of the time that it stands for. The last one may come
  // just after the collective, before the thread has woken, so the middle of the row counts too.
  Meeting During(const SampleRow& row) const {
    const auto covers = [&](const std::vector<Interval>& list) {
      return Holds(list, row.end_ps) || Holds(list, row.start_ps + row.ps() / 2);
    };
    if (covers(on_device_)) return Meeting::kOnDevice;
    return covers(on_host_) ? Meeting::kOnHost : Meeting::kNone;
  }

 private:
  void Add(const Collective& item) {
    if (item.ps() <= 0) return;
    std::vector<Interval>& list = item.device == Collective::kOnHost ? on_host_ : on_device_;
    if (list.empty() || item.start_ps > list.back().end_ps) list.push_back(item);
    list.back().end_ps = std::max(list.back().end_ps, item.end_ps);
  }

  static bool Holds(const std::vector<Interval>& list, int64_t time_ps) {
    const auto next = std::partition_point(
        list.begin(), list.end(), [&](const Interval& one) { return one.end_ps < time_ps; });
    return next != list.end() && next->start_ps < time_ps;
  }

  std::vector<Interval> on_host_;
  std::vector<Interval> on_device_;
};

class Meter {
 public:
  Meter(StackTraits& traits, Threads threads) : traits_(traits), threads_(threads) {}

  void Add(const Excerpt& excerpt) {
    const Profile& profile = traits_.profile();
    const ProcessProfile& process = profile.processes[excerpt.process];
    // A helper that idles does so for as long as the steps last, however many they are.
    scale_ = threads_ == Threads::kHelpers ? excerpt.per_time : excerpt.per_step;
    if (threads_ == Threads::kWorkers) {
      for (const int i : profile.jobs[process.job].processes) {
        const ProcessProfile& other = profile.processes[i];
        if (other.role == kWorkerRole && other.rank == process.rank && other.host == process.host &&
            i != excerpt.process) {
          AddThreads(other, excerpt.windows);
        }
      }
    } else {
      AddThreads(process, excerpt.windows);
    }
    loading_ns_ += scale_ * ToNs(excerpt.parts.loading_ps);
    gc_ns_ += scale_ * ToNs(excerpt.parts.gc_ps);
    compile_ns_ += scale_ * ToNs(excerpt.parts.compilation_ps);
  }

  TimeSpent Finish() {
    for (auto& [stack, times] : spent_.stacks) {
      // A place that mostly waits for other ranks does so too when a sample just misses the
      // collective.
      if (times[State::kAwaiting] > times[State::kLock]) {
        times[State::kAwaiting] += std::exchange(times[State::kLock], 0);
      }
      spent_.total.Add(times);
      const uint16_t marks = traits_.MarksOf(stack);
      if ((marks & kInLoader) != 0) spent_.loading_ns += times.all_ns();
      if ((marks & kInGc) != 0) spent_.gc_ns += times.all_ns();
      if ((marks & kInCompiler) != 0) spent_.compile_ns += times.all_ns();
    }
    spent_.loading_ns = std::max(spent_.loading_ns, loading_ns_);
    spent_.gc_ns = std::max(spent_.gc_ns, gc_ns_);
    spent_.compile_ns = std::max(spent_.compile_ns, compile_ns_);
    return std::move(spent_);
  }

 private:
  void AddThreads(const ProcessProfile& process, const std::vector<Interval>& windows) {
    const Meetings meetings(process);
    absl::flat_hash_map<int64_t, const ThreadTimeline*> by_id;
    for (const ThreadTimeline& thread : process.threads) by_id[thread.id] = &thread;
    // Where the kernel hides system calls, no thread is ever seen in one.
    shows_system_calls_ = std::ranges::any_of(process.threads, [](const ThreadTimeline& thread) {
      return std::ranges::any_of(thread.rows, [](const SampleRow& row) {
        return row.key.activity == ThreadActivity::kBlocked && row.key.detail != kNoName;
      });
    });
    for (const ThreadTimeline& thread : process.threads) {
      if (threads_ != Threads::kWorkers && thread.drives_job == (threads_ == Threads::kHelpers)) {
        continue;
      }
      for (const Interval& window : windows) {
        for (const SampleRow& row : RowsIn(thread, window)) {
          const Interval time{std::max(row.start_ps, window.start_ps),
                              std::min(row.end_ps, window.end_ps)};
          if (threads_ != Threads::kGilHolders) {
            AddRow(thread, row, time.ps(), meetings.During(row));
          } else if (row.key.activity == ThreadActivity::kWaitingForGil) {
            const auto holder = by_id.find(row.key.detail);
            if (holder != by_id.end()) AddHolder(*holder->second, time);
          }
        }
      }
    }
  }

  void AddHolder(const ThreadTimeline& holder, const Interval& time) {
    for (const SampleRow& row : RowsIn(holder, time)) {
      AddRow(holder, row, row.OverlapPs(time.start_ps, time.end_ps), Meeting::kNone);
    }
  }

  void AddRow(const ThreadTimeline& thread, const SampleRow& row, int64_t ps, Meeting meeting) {
    const bool is_blocked = row.key.activity == ThreadActivity::kBlocked;
    State state = traits_.StateOf(row.key, meeting);
    if (state == State::kMemory && is_blocked && !shows_system_calls_) state = State::kLock;
    // Only a driver's wait for another thread holds up the job. The others wait for work so.
    if (state == State::kLock && threads_ != Threads::kDrivers) state = State::kAwaiting;
    const double ns = scale_ * ToNs(ps);
    // However many samples a row has, only its ends are in doubt, by about one period together.
    const double period_ns = scale_ * row.period_ns;
    const double variance = period_ns * std::min(period_ns, ns);
    StateTimes& times = spent_.stacks[row.key.stack];
    times[state] += ns;
    if (state == State::kCore || state == State::kGil) times.wait_variance += variance;
    if (!IsWork(state)) return;
    times.work_variance += variance;
    if (is_blocked) spent_.system_calls[{row.key.stack, row.key.detail}] += ns;
    if (threads_ != Threads::kDrivers) spent_.thread_names[{row.key.stack, thread.name}] += ns;
  }

  StackTraits& traits_;
  const Threads threads_;
  double scale_ = 1;
  bool shows_system_calls_ = false;
  double loading_ns_ = 0;  // These three are from the steps' parts.
  double gc_ns_ = 0;
  double compile_ns_ = 0;
  TimeSpent spent_;
};

TimeSpent MeasureAll(StackTraits& traits, const std::vector<Excerpt>& excerpts, Threads threads) {
  Meter meter(traits, threads);
  for (const Excerpt& excerpt : excerpts) meter.Add(excerpt);
  return meter.Finish();
}

}  // namespace

double StateTimes::work_ns() const {
  return std::accumulate(ns.begin(), ns.begin() + static_cast<int>(State::kCore), 0.0);
}

double StateTimes::all_ns() const { return std::accumulate(ns.begin(), ns.end(), 0.0); }

void StateTimes::Add(const StateTimes& other, double scale) {
  for (size_t i = 0; i < kStates; ++i) ns[i] += scale * other.ns[i];
  work_variance += scale * scale * other.work_variance;
  wait_variance += scale * scale * other.wait_variance;
}

StateTimes MedianOf(const std::vector<StateTimes>& all) {
  StateTimes median;
  std::vector<double> values(all.size());
  for (size_t state = 0; state < kStates; ++state) {
    for (size_t i = 0; i < all.size(); ++i) values[i] = all[i].ns[state];
    median.ns[state] = Median(values);
  }
  // The median of a few values varies about as their mean does.
  const auto count = static_cast<double>(all.size());
  for (const StateTimes& times : all) {
    median.work_variance += times.work_variance / (count * count);
    median.wait_variance += times.wait_variance / (count * count);
  }
  return median;
}

bool Difference::WorksLonger() const {
  return work_excess_ns() > kMinErrors * std::sqrt(own.work_variance + usual.work_variance);
}

bool Difference::WaitsLonger(State state) const {
  return Excess(state) > kMinErrors * std::sqrt(own.wait_variance + usual.wait_variance);
}

bool Contrast::has_samples() const {
  return !own.stacks.empty() &&
         std::ranges::any_of(usual, [](const TimeSpent& one) { return !one.stacks.empty(); });
}

Difference Contrast::total() const {
  std::vector<StateTimes> totals;
  totals.reserve(usual.size());
  for (const TimeSpent& one : usual) totals.push_back(one.total);
  return {own.total, MedianOf(totals)};
}

double Contrast::UsualNs(double TimeSpent::*part) const {
  std::vector<double> values;
  values.reserve(usual.size());
  for (const TimeSpent& one : usual) values.push_back(one.*part);
  return Median(std::move(values));
}

Contrast Measure(StackTraits& traits, const Comparison& comparison, Threads threads) {
  Contrast contrast{.own = MeasureAll(traits, comparison.own, threads)};
  contrast.usual.reserve(comparison.usual.size());
  for (const std::vector<Excerpt>& excerpts : comparison.usual) {
    contrast.usual.push_back(MeasureAll(traits, excerpts, threads));
  }
  // A peer that was not sampled is not one that spends no time. But one may well have no workers,
  // or nobody who holds its GIL.
  if (threads == Threads::kDrivers && contrast.has_samples()) {
    std::erase_if(contrast.usual, [](const TimeSpent& one) { return one.stacks.empty(); });
  }
  return contrast;
}

std::span<const SampleRow> RowsIn(const ThreadTimeline& thread, const Interval& window) {
  const auto first = std::ranges::partition_point(
      thread.rows, [&](const SampleRow& row) { return row.end_ps <= window.start_ps; });
  return {first, std::partition_point(first, thread.rows.end(), [&](const SampleRow& row) {
            return row.start_ps < window.end_ps;
          })};
}

}  // namespace planetrace::report::explain
