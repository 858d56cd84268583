#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "client/capture/cluster_clock.h"
#include "proto/clock/client_clock.h"

namespace planetrace {

// What the thread that leads a capture has decided, for the hosts' threads to follow.
class Schedule {
 public:
  struct State {
    uint64_t version = 0;
    // Rises with each candidate for the reference. Hosts report back when they have tried it.
    int peer_round = 0;
    std::optional<size_t> reference;
    v1::PeerEndpoint peer;
    CommonWindow window;
    bool is_abandoned = false;

    bool IsWindowOver() const { return window.stop_ns != 0 && ClientNowNs() >= window.stop_ns; }
  };

  State Get() const {
    const std::lock_guard lock(mutex_);
    return state_;
  }

  template <typename Change>
  void Update(Change change) {
    const std::lock_guard lock(mutex_);
    change(state_);
    ++state_.version;
    changed_.notify_all();
  }

  // Returns when the state is newer than `seen`, or at `until_ns` by ClientNowNs.
  State Await(const State& seen, int64_t until_ns) const {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::nanoseconds(until_ns - ClientNowNs()),
                      [&] { return state_.version != seen.version; });
    return state_;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  State state_;
};

}  // namespace planetrace
