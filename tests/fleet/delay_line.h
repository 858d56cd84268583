#pragma once

#include <event2/event.h>

#include <deque>
#include <memory>
#include <string>

#include "absl/time/time.h"
#include "proto/base/file.h"

struct bufferevent;

namespace planetrace::fleet {

// Carries bytes between two sockets, each way after a delay. It is for the thread of its loop.
class DelayLine {
 public:
  DelayLine(event_base* loop, UniqueFd one, UniqueFd other, absl::Duration delay);

  // From now on nothing gets through, and the sockets stay open.
  void Freeze();

 private:
  // One direction.
  struct Way {
    void Receive();
    void Deliver();

    std::unique_ptr<bufferevent, void (*)(bufferevent*)> from;
    std::unique_ptr<event, void (*)(event*)> timer;
    bufferevent* to = nullptr;
    absl::Duration delay;
    std::deque<std::pair<absl::Time, std::string>> in_flight;
  };
  static Way WayFrom(event_base* loop, UniqueFd socket, absl::Duration delay, Way* place);

  Way there_;
  Way back_;
};

}  // namespace planetrace::fleet
