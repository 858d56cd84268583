#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/async/event_loop.h"
#include "client/capture/cluster_clock.h"

namespace planetrace {

// What has been decided for all hosts of a capture. The hosts' tasks follow it.
class Schedule {
 public:
  struct State {
    // Each round names a host that may become the clock reference, and `peer` says where it
    // answers. The other hosts probe it, and then report the round as done.
    int peer_round = 0;
    std::optional<size_t> reference;
    v1::PeerEndpoint peer;
    CommonWindow window;
    int64_t history_until_ns = 0;  // Where a host that keeps no history begins. 0 if none is read.
    bool is_abandoned = false;     // The hosts' tasks must end at once.

    bool IsWindowOver(int64_t now_ns) const {
      return window.stop_ns != 0 && now_ns >= window.stop_ns;
    }
  };

  // It may change whenever a task waits.
  const State& state() const { return state_; }

  // `changed` is set at each update.
  void Subscribe(Wakeup& changed) { subscribers_.push_back(&changed); }

  void Update(absl::FunctionRef<void(State&)> change) {
    change(state_);
    for (Wakeup* changed : subscribers_) changed->Set();
  }

  // A host's history reaches back to this time.
  void NoteHistory(int64_t since_ns) { history_since_ns_ = std::min(history_since_ns_, since_ns); }

  // Moves the window's start back by `history_ns`, but no further than any host's history reaches.
  // One that joins late may take it further. That concerns no other host, so none is woken.
  void ExtendIntoPast(int64_t history_ns) {
    const int64_t until_ns = state_.history_until_ns;
    state_.window.start_ns = std::clamp(history_since_ns_, until_ns - history_ns, until_ns);
  }

 private:
  State state_;
  int64_t history_since_ns_ = INT64_MAX;
  std::vector<Wakeup*> subscribers_;
};

}  // namespace planetrace
