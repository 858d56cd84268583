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
// The host is the thread that last launched kernels while that has a scope open, as autograd's has
// in a backward pass, and else the thread that runs the steps. While a GPU works, and in a process
// that has none, an event costs a comparison or two.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/scan/attribution.h"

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

  void AddGpuWork(int64_t end_ps) {
    idle_from_ps_ = idle_from_ps_ == INT64_MAX ? end_ps : std::max(idle_from_ps_, end_ps);
    if (!has_steps_ && (!has_gpu_work_ || !unsure_.empty())) Settle();
  }
  void AddScope(Thread& thread, const DecodedEvent& scope) {
    if (idle_from_ps_ != INT64_MAX && &thread != launcher_) ConsiderLauncher(thread, scope);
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
  }

  // Sets ProcessSigns::idle_times. The process's steps and threads must be final.
  void Finish();

 private:
  // Times by a small number, which can be added to another's at the cost of those that it holds.
  class Times {
   public:
    void Add(uint32_t key, int64_t ps) {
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

  void ChargeUntil(int64_t now_ps);
  int64_t ChargeNext(Interval idle);
  HostWork WorkOfScope(NodeId node);
  void ConsiderLauncher(Thread& thread, const DecodedEvent& scope);
  void Settle();
  void AddCodeSpan(const CodeSpan& span);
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
  std::vector<std::optional<HostWork>> scope_work_;  // By node.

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

}  // namespace planetrace::report
