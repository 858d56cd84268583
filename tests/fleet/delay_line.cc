#include "tests/fleet/delay_line.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>

#include "absl/time/clock.h"

namespace planetrace::fleet {

// `place` is where the result is to be kept.
DelayLine::Way DelayLine::WayFrom(event_base* loop, UniqueFd socket, absl::Duration delay,
                                  Way* place) {
  const auto deliver = [](int, short, void* way) { static_cast<Way*>(way)->Deliver(); };
  const auto receive = [](bufferevent*, void* way) { static_cast<Way*>(way)->Receive(); };
  Way way{.from = {bufferevent_socket_new(loop, socket.Release(), BEV_OPT_CLOSE_ON_FREE),
                   bufferevent_free},
          .timer = {evtimer_new(loop, deliver, place), event_free},
          .delay = delay};
  bufferevent_setcb(way.from.get(), receive, nullptr, nullptr, place);
  bufferevent_enable(way.from.get(), EV_READ | EV_WRITE);
  return way;
}

DelayLine::DelayLine(event_base* loop, UniqueFd one, UniqueFd other, absl::Duration delay)
    : there_(WayFrom(loop, std::move(one), delay, &there_)),
      back_(WayFrom(loop, std::move(other), delay, &back_)) {
  there_.to = back_.from.get();
  back_.to = there_.from.get();
}

void DelayLine::Freeze() {
  for (Way* way : {&there_, &back_}) {
    bufferevent_disable(way->from.get(), EV_READ | EV_WRITE);
    way->in_flight.clear();
  }
}

// HTTP/2's flow control bounds what is in flight.
void DelayLine::Way::Receive() {
  std::string bytes(evbuffer_get_length(bufferevent_get_input(from.get())), '\0');
  bufferevent_read(from.get(), bytes.data(), bytes.size());
  in_flight.emplace_back(absl::Now() + delay, std::move(bytes));
  if (in_flight.size() == 1) Deliver();
}

void DelayLine::Way::Deliver() {
  const absl::Time now = absl::Now();
  for (; !in_flight.empty() && in_flight.front().first <= now; in_flight.pop_front()) {
    const std::string& bytes = in_flight.front().second;
    bufferevent_write(to, bytes.data(), bytes.size());
  }
  if (in_flight.empty()) return;
  const timeval wait = absl::ToTimeval(in_flight.front().first - now);
  evtimer_add(timer.get(), &wait);
}

}  // namespace planetrace::fleet
