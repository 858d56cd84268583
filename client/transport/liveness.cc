#include "client/transport/liveness.h"

#include <algorithm>
#include <numeric>

namespace planetrace {
namespace {

constexpr absl::Duration kPingPause = absl::Milliseconds(250);
// When no host has come further for this long, those that are awaited are asked if they are there.
constexpr int64_t kLullNs = 250'000'000;

}  // namespace

void Liveness::PingIfDue(int64_t now_ns, absl::Duration patience, TaskGroup& tasks) {
  if (now_ns < next_ping_ns_) return;
  next_ping_ns_ = kNoDeadline;
  tasks.Start(Ping(patience, notes_));
}

Task<> Liveness::Ping(absl::Duration patience, uint64_t notes_before) {
  if (notes_ == notes_before) {
    const absl::Status status = co_await link_.Ping(patience);
    if (notes_ == notes_before) silence_ = status;
  }
  next_ping_ns_ = EventLoop::Current().NsAfter(kPingPause);
}

void Liveness::Note(absl::Status silence) {
  ++notes_;
  silence_ = std::move(silence);
}

void Liveness::CancelCalls() {
  ++notes_;
  link_.CancelCalls();
}

StragglerWait::StragglerWait(size_t host_count, Awaited awaited, absl::Duration timeout,
                             EventLoop& loop, TaskGroup& tasks)
    : awaited_(std::move(awaited)),
      timeout_(timeout),
      loop_(loop),
      tasks_(tasks),
      hosts_(host_count),
      began_ns_(loop.NowNs()),
      changed_ns_(began_ns_) {
  std::iota(hosts_.begin(), hosts_.end(), 0);
}

bool StragglerWait::IsOver(bool can_go_on) {
  const int64_t now_ns = loop_.NowNs();
  if (std::erase_if(hosts_, [this](size_t host) { return awaited_(host) == nullptr; }) != 0) {
    changed_ns_ = now_ns;
  }
  if (hosts_.empty()) return true;
  if (!can_go_on) return false;
  const bool is_lull = now_ns - changed_ns_ >= kLullNs;
  // If the others were slow to answer, the network or this machine is, and these get longer too.
  const absl::Duration patience =
      std::max({absl::Seconds(1), timeout_ / 5, absl::Nanoseconds(changed_ns_ - began_ns_) / 2});
  bool are_all_silent = true;
  for (const size_t host : hosts_) {
    Liveness& liveness = *awaited_(host);
    // One that is known as silent is asked at once, and so has the lull to show that it is back.
    if (is_lull || liveness.is_silent()) liveness.PingIfDue(now_ns, patience, tasks_);
    are_all_silent = are_all_silent && liveness.is_silent();
  }
  return is_lull && are_all_silent;
}

}  // namespace planetrace
