// Adds up what the host of one process did while none of its GPUs had work.
//
// Events come in the order of their starts. So when one begins, all that was open since the one
// before it is still on the threads' stacks, and the idle time in between is charged to that:
//
//   host   |-- loading --|-- train_step ---------------------|
//                             |- aten::mm -|
//   GPU  ==|                           |==== gemm ====|
//   idle   |   loading   |code|launching              | code |
//
// A gap before work that was launched already is not the host's doing, whatever that does then.
//
// The host is the thread that last launched kernels while that has a scope open, as autograd's has
// in a backward pass, and else the thread that runs the steps. While a GPU works, and in a process
// that has none, an event costs a comparison or two.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "proto/scan/attribution.h"

namespace planetrace::report {

class IdleTally {
 public:
  IdleTally(Profile& profile, ProcessProfile& process, const Interval& selected, size_t max_kept);

  // Call it when the process turns out to have a GPU. Nothing is charged before.
  void Start() {
    if (idle_from_ps_ == INT64_MAX) idle_from_ps_ = INT64_MIN;
  }
  // Call it for every event, before that is put on a stack or passed to the others below. Call it
  // also for the end of the last.
  void Advance(int64_t now_ps) {
    if (now_ps > idle_from_ps_) ChargeUntil(now_ps);
  }

  void AddGpuWork(const DecodedEvent& work, int64_t end_ps) {
    if (gap_size_ != 0) {
      EndGap(work.Has(kCorrelationField) && work.Bits(kCorrelationField) != 0 &&
             work.Bits(kCorrelationField) <= launched_before_gap_);
    }
    is_in_gap_ = false;
    idle_from_ps_ = idle_from_ps_ == INT64_MAX ? end_ps : std::max(idle_from_ps_, end_ps);
    if (!has_steps_ && (!has_gpu_work_ || !unsure_.empty())) Settle();
  }
  void AddScope(Thread& thread, const DecodedEvent& scope) {
    if (idle_from_ps_ == INT64_MAX) return;
    if (&thread != launcher_) ConsiderLauncher(thread, scope);
    if (&thread != launcher_ || !scope.Has(kCorrelationField) ||
        scope.start_ps < latest_call_end_ps_)
      return;
    earlier_call_ = std::exchange(latest_call_, scope.Bits(kCorrelationField));
    latest_call_end_ps_ = scope.end_ps;
  }
  // Until steps show which thread drives the job, it is the main one, or else the first.
  void AddThread(Thread& thread, bool is_main) {
    if (driver_ == nullptr || (is_main && !has_steps_)) driver_ = &thread;
  }
  void AddStep(Thread& thread, const Interval& step);
  // For loading, a garbage collection or a compilation, which count whatever they call.
  void AddSpan(HostWork work, int64_t end_ps) {
    int64_t& until_ps = span_ends_ps_[static_cast<size_t>(work)];
    until_ps = std::max(until_ps, end_ps);
    spans_end_ps_ = std::max(spans_end_ps_, end_ps);
  }

  // Sets ProcessSigns::idle_times. The process's steps and threads must be final.
  void Finish();

 private:
  // A gap between kernels that are both queued is far too brief for the host to do this many
  // things.
  static constexpr size_t kMaxWaitingSlices = 1024;

  // Times by a small number, which can be added to another's at the cost of those that it holds.
  class Times {
   public:
    [[gnu::always_inline]] void Add(uint32_t key, int64_t ps) {
      if (key >= ps_.size()) ps_.resize(2 * key + 1);
      if (ps_[key] == 0) keys_.push_back(key);
      ps_[key] += ps;
    }
    void MoveTo(Times& other);
    void Clear();
    bool empty() const { return keys_.empty(); }
    const std::vector<uint32_t>& keys() const { return keys_; }
    int64_t operator[](uint32_t key) const { return ps_[key]; }

   private:
    std::vector<int64_t> ps_;
    std::vector<uint32_t> keys_;
  };
  // A stretch of time, and how much of it was idle in the job's own code. Samples explain that.
  struct CodeSpan : Interval {
    int64_t idle_ps = 0;
  };

  // Some idle time in which the host does one thing.
  struct Slice : Interval {
    uint32_t key = 0;
    bool is_in_step = false;
    bool needs_samples = false;
  };

  void ChargeUntil(int64_t now_ps);
  Slice FirstSliceOf(const Interval& idle);
  void EndGap(bool host_was_ahead);
  HostWork WorkOfScope(NodeId node) {
    return node < scope_work_.size() && scope_work_[node] ? *scope_work_[node] : FindWork(node);
  }
  HostWork FindWork(NodeId node);
  void ConsiderLauncher(Thread& thread, const DecodedEvent& scope);
  void Settle();
  void AddCodeSpan(int64_t start_ps, int64_t end_ps, int64_t idle_ps);
  void WidenCodeSpans();
  std::vector<IdleTime> TimesFromSamples();

  Profile& profile_;
  ProcessProfile& process_;
  const Interval counted_;  // The selected time, less the history's part.
  const size_t max_kept_;
  int64_t idle_from_ps_ = INT64_MAX;  // Until then a GPU works, or the time is charged already.
  Thread* driver_ = nullptr;
  Thread* launcher_ = nullptr;
  absl::flat_hash_set<const Thread*> launchers_;
  std::array<int64_t, 3> span_ends_ps_{};            // By HostWork.
  int64_t spans_end_ps_ = 0;                         // The latest of those.
  std::vector<std::optional<HostWork>> scope_work_;  // By node.
  absl::flat_hash_map<NameId, std::optional<HostWork>> work_of_name_;

  // The correlation ids of the launcher's last two calls of the runtime. They count up.
  uint64_t earlier_call_ = 0;
  uint64_t latest_call_ = 0;
  int64_t latest_call_end_ps_ = 0;
  bool is_in_gap_ = false;
  uint64_t launched_before_gap_ = 0;
  // They wait for the work that ends the gap, unless they are many.
  std::array<Slice, kMaxWaitingSlices> gap_;
  size_t gap_size_ = 0;

  bool has_steps_ = false;
  bool has_gpu_work_ = false;
  int64_t steps_end_ps_ = 0;
  int64_t first_step_end_ps_ = INT64_MAX;  // 0 once the second has begun.
  Times times_;
  Times of_first_step_;
  Times unsure_;  // Since the last step, or with no steps the last GPU work: it may be a shutdown.

  std::vector<CodeSpan> code_spans_;
  int64_t span_ps_ = 100'000'000;  // Idle stretches that lie this close share a span.
};

// Sorts them, the longest first. Those after the first `max_places` lose their places, and become
// one entry for each kind of work, so the total stays.
void JoinShortestIdleTimes(size_t max_places, std::vector<IdleTime>& times);

}  // namespace planetrace::report
