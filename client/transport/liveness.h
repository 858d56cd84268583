// Tells a host that is slow from one that is silent, so that only the first holds up the others.
#pragma once

#include <functional>
#include <vector>

#include "client/async/event_loop.h"
#include "client/transport/host_link.h"

namespace planetrace {

// Whether one host answers pings.
class Liveness {
 public:
  explicit Liveness(HostLink& link) : link_(link) {}

  // Asks whether the host is there, unless that is under way or was done a moment ago.
  void PingIfDue(int64_t now_ns, absl::Duration patience, TaskGroup& tasks);
  bool is_pinging() const { return next_ping_ns_ == kNoDeadline; }

  // For what is known from other calls. Either outranks a ping that is under way.
  void NoteAnswer() { Note(absl::OkStatus()); }
  void Note(absl::Status silence);

  // Whether the last ping got no answer, and nothing else has come since.
  bool is_silent() const { return !silence_.ok(); }
  const absl::Status& silence() const { return silence_; }

  // Cancels all of the link's calls. A ping that ends so says nothing of the host.
  void CancelCalls();

 private:
  Task<> Ping(absl::Duration patience, uint64_t notes_before);

  HostLink& link_;
  int64_t next_ping_ns_ = 0;
  uint64_t notes_ = 0;
  absl::Status silence_;
};

// A wait for many hosts, which lasts as long as one of them shows that it is there. Pings begin
// only when no host has come further for a moment, so hosts that keep up get none.
class StragglerWait {
 public:
  // Gives null for a host that is not awaited any more.
  using Awaited = std::function<Liveness*(size_t host)>;

  // `timeout` is that of the calls which are awaited. The pings run in `tasks`.
  StragglerWait(size_t host_count, Awaited awaited, absl::Duration timeout, EventLoop& loop,
                TaskGroup& tasks);

  // Call this every few milliseconds. Unless the caller `can_go_on` with the hosts that it has,
  // silent ones are awaited too.
  bool IsOver(bool can_go_on);

 private:
  const Awaited awaited_;
  const absl::Duration timeout_;
  EventLoop& loop_;
  TaskGroup& tasks_;
  std::vector<size_t> hosts_;  // Those that are still awaited.
  const int64_t began_ns_;
  int64_t changed_ns_;
};

}  // namespace planetrace
