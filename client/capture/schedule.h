#pragma once

#include <optional>

#include "absl/synchronization/mutex.h"
#include "client/capture/cluster_clock.h"
#include "client/capture/time_source.h"

namespace planetrace {

// What the main thread of a capture has decided. It publishes here, and the hosts' threads follow.
class Schedule {
 public:
  struct State {
    uint64_t version = 0;  // Rises with each update.
    // Each round names a host that may become the clock reference, and `peer` says where it
    // answers. The other hosts probe it, and then report the round as done.
    int peer_round = 0;
    std::optional<size_t> reference;
    v1::PeerEndpoint peer;
    CommonWindow window;
    int64_t history_until_ns = 0;  // Where a host that keeps no history begins. 0 if none is read.
    bool is_abandoned = false;     // The hosts' threads must end at once.

    bool IsWindowOver(int64_t now_ns) const {
      return window.stop_ns != 0 && now_ns >= window.stop_ns;
    }
  };

  explicit Schedule(TimeSource& time) : time_(time) {}

  State Get() const {
    const absl::MutexLock lock(&mutex_);
    return state_;
  }

  void Update(absl::FunctionRef<void(State&)> change) {
    const absl::MutexLock lock(&mutex_);
    change(state_);
    ++state_.version;
    changed_.SignalAll();
  }

  // Returns when the state is newer than `seen`, or at `deadline_ns`.
  State Await(const State& seen, int64_t deadline_ns) const {
    const absl::MutexLock lock(&mutex_);
    const auto is_newer = [&] {
      mutex_.AssertHeld();
      return state_.version != seen.version;
    };
    time_.Await(mutex_, changed_, is_newer, deadline_ns);
    return state_;
  }

  // Has the waiting threads look at their deadlines again. Abseil times a wait by the wall clock,
  // so they would oversleep if that were set back.
  void RecheckDeadlines() { changed_.SignalAll(); }

 private:
  TimeSource& time_;
  mutable absl::Mutex mutex_;
  // Not an absl::Condition, which every unlock would evaluate for each of thousands of hosts.
  mutable absl::CondVar changed_;
  State state_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace planetrace
