#pragma once

#include <algorithm>
#include <functional>
#include <list>

#include "server/convert/timeline.h"
#include "server/recording/machine_clock.h"
#include "server/recording/scheduler.h"

namespace planetrace {

// A machine with no threads, whose time passes only when a test or a wait lets it.
class Simulation : public MachineClock, public Scheduler {
 public:
  static constexpr int64_t kEpochNs = 1'800'000'000'000'000'000;

  int64_t WallNs() const override { return kEpochNs + steady_ns_ + wall_step_ns; }
  int64_t SteadyNs() const override { return steady_ns_; }
  uint64_t Ticks(abi::ClockKind /*kind*/ = {}) const override {
    const uint64_t read = ticks;
    if (--readings_until_preemption == 0) while_preempted();
    return read;
  }
  // Time passes, but no task runs.
  void Sleep(absl::Duration duration) const override {
    const int64_t ns = std::max<int64_t>(absl::ToInt64Nanoseconds(duration), 0);
    steady_ns_ += ns;
    ticks += std::llround(static_cast<double>(ns) * ticks_per_ns);
  }

  std::unique_ptr<Task> NewTask(std::function<Pause()> step) override {
    return std::make_unique<SimulatedTask>(*this, std::move(step));
  }
  bool Await(absl::Mutex& mutex, const absl::Condition& condition,
             absl::Duration timeout) override ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mutex.Unlock();
    RunUntil([&] { return condition.Eval(); }, std::min(timeout, absl::Hours(1)));
    mutex.Lock();
    return condition.Eval();
  }

  void RunFor(absl::Duration duration) {
    RunUntil([] { return false; }, duration);
  }
  void RunUntil(const std::function<bool()>& is_reached, absl::Duration timeout) {
    const int64_t end_ns = steady_ns_ + absl::ToInt64Nanoseconds(timeout);
    while (true) {
      for (const auto& process : processes) process();
      if (is_reached()) return;
      const auto next = std::ranges::min_element(tasks_, {}, &SimulatedTask::DueNs);
      const int64_t due_ns = next == tasks_.end() ? kNeverNs : (*next)->DueNs();
      Sleep(absl::Nanoseconds(std::min(due_ns, end_ns) - steady_ns_));
      if (due_ns > end_ns) return;
      (*next)->Run();
    }
  }

  // Stand-ins for other processes, which get a turn after each step.
  std::list<std::function<void()>> processes;
  int64_t wall_step_ns = 0;
  double ticks_per_ns = 2;
  mutable uint64_t ticks = uint64_t{1} << 40;
  int steps = 0;
  // Lets something happen just after the daemon has read the clock for the Nth time.
  mutable int64_t readings_until_preemption = 0;
  std::function<void()> while_preempted;

 private:
  class SimulatedTask : public Task {
   public:
    SimulatedTask(Simulation& simulation, std::function<Pause()> step)
        : simulation_(simulation), step_(std::move(step)) {
      simulation_.tasks_.push_back(this);
    }
    ~SimulatedTask() override { simulation_.tasks_.remove(this); }

    void Wake() override { due_ns_ = 0; }
    int64_t DueNs() const { return doorbell_ != nullptr && *doorbell_ == 0 ? 0 : due_ns_; }
    void Run() {
      due_ns_ = kNeverNs;
      if (doorbell_ != nullptr) *std::exchange(doorbell_, nullptr) = 0;
      ++simulation_.steps;
      const Pause pause = step_();
      if (pause.duration == absl::InfiniteDuration()) return;
      due_ns_ =
          std::min(due_ns_, simulation_.steady_ns_ + absl::ToInt64Nanoseconds(pause.duration));
      if ((doorbell_ = pause.doorbell) != nullptr) *doorbell_ = 1;
    }

   private:
    Simulation& simulation_;
    const std::function<Pause()> step_;
    int64_t due_ns_ = kNeverNs;
    std::atomic<uint32_t>* doorbell_ = nullptr;
  };

  mutable int64_t steady_ns_ = 0;
  std::list<SimulatedTask*> tasks_;
};

}  // namespace planetrace
