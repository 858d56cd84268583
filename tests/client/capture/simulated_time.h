#pragma once

#include <algorithm>
#include <list>
#include <set>

#include "absl/synchronization/notification.h"
#include "client/capture/time_source.h"

namespace planetrace {

// Runs one thread at a time, each until it waits. When none can go on, the clock jumps to the
// earliest deadline. So a test never sleeps, and its threads always interleave in the same way.
class SimulatedTime final : public TimeSource {
 public:
  static constexpr int64_t kEpochNs = 1'800'000'000'000'000'000;

  int64_t NowNs() const override { return now_ns_; }

  void SleepFor(absl::Duration duration) override {
    WaitUntil([] { return false; }, now_ns_ + absl::ToInt64Nanoseconds(duration));
  }

  void Await(absl::Mutex& mutex, absl::CondVar& /*changed*/, absl::FunctionRef<bool()> is_done,
             int64_t deadline_ns) override ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mutex.Unlock();
    const auto is_done_under_lock = [&] {
      const absl::MutexLock lock(&mutex);
      return is_done();
    };
    WaitUntil(is_done_under_lock, deadline_ns);
    mutex.Lock();
  }

  std::thread StartThread(std::function<void()> body) override {
    const auto turn = Enqueue([] { return true; }, now_ns_);
    return std::thread([this, turn, body = std::move(body)] {
      turn->WaitForNotification();
      body();
      ended_.insert(std::this_thread::get_id());
      RunNext();
    });
  }

  void Join(std::thread& thread) override {
    WaitUntil([&] { return ended_.contains(thread.get_id()); }, INT64_MAX);
    ended_.erase(thread.get_id());
    thread.join();
  }

  // Lets the other threads run until `is_done`, or until the deadline.
  void WaitUntil(std::function<bool()> is_done, int64_t deadline_ns) {
    const auto turn = Enqueue(std::move(is_done), deadline_ns);
    RunNext();
    turn->WaitForNotification();
  }

 private:
  struct Waiter {
    std::function<bool()> is_done;
    int64_t deadline_ns;
    std::shared_ptr<absl::Notification> turn;
  };

  std::shared_ptr<absl::Notification> Enqueue(std::function<bool()> is_done, int64_t deadline_ns) {
    waiters_.push_back({std::move(is_done), deadline_ns, std::make_shared<absl::Notification>()});
    return waiters_.back().turn;
  }

  void RunNext() {
    auto next = std::find_if(waiters_.begin(), waiters_.end(),
                             [](const Waiter& waiter) { return waiter.is_done(); });
    if (next == waiters_.end()) {
      next = std::min_element(waiters_.begin(), waiters_.end(), [](const auto& a, const auto& b) {
        return a.deadline_ns < b.deadline_ns;
      });
      now_ns_ = std::max(now_ns_, next->deadline_ns);
    }
    // No test takes a simulated day, so its threads are waiting for each other.
    if (now_ns_ > kEpochNs + absl::ToInt64Nanoseconds(absl::Hours(24))) std::abort();
    const auto turn = next->turn;
    waiters_.erase(next);
    turn->Notify();
  }

  // Only the one running thread touches these.
  int64_t now_ns_ = kEpochNs;
  std::list<Waiter> waiters_;
  std::set<std::thread::id> ended_;
};

}  // namespace planetrace
