#pragma once

#include <algorithm>
#include <cstdlib>

#include "client/async/event_loop.h"

namespace planetrace {

// When no task can go on, the clock jumps to the earliest deadline. So a test never sleeps, and its
// tasks always interleave in the same way.
class SimulatedTime final : public EventLoop {
 public:
  static constexpr int64_t kEpochNs = 1'800'000'000'000'000'000;

  int64_t NowNs() const override { return now_ns_; }
  void Submit(WorkerPool& /*pool*/, std::function<void()> job) override { job(); }

 private:
  void Idle(int64_t deadline_ns) override {
    // No test takes a simulated day, so its tasks are waiting for each other.
    if (deadline_ns > kEpochNs + absl::ToInt64Nanoseconds(absl::Hours(24))) std::abort();
    now_ns_ = std::max(now_ns_, deadline_ns);
  }

  int64_t now_ns_ = kEpochNs;
};

}  // namespace planetrace
