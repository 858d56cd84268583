#include "client/replay/meetings.h"

#include "absl/container/flat_hash_set.h"
#include "client/replay/transfers.h"
#include "client/scan/matching.h"

namespace planetrace::report {
namespace {

// Of a process with several GPUs, only the one that enters a collective last takes part in it. The
// others' waiting for that one is no waiting of the process.
void CollectCalls(const Profile& profile, const Matches& matches, JobGraph& graph) {
  absl::flat_hash_set<const Collective*> of_last_gpus;
  for (const Matches::Match& match : matches.all()) {
    for (const Arrival& arrival : matches.ArrivalsOf(match)) {
      if (profile.processes[arrival.process].gpus.size() > 1) of_last_gpus.insert(arrival.event);
    }
  }
  Directions directions(profile.names);
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    const std::vector<RankStep>& steps = graph.lanes[i].steps;
    auto step = steps.begin();
    const ProcessProfile& process = profile.processes[graph.lanes[i].process];
    const bool has_several_gpus = std::ranges::count_if(process.gpus, &GpuUse::is_counted) > 1;
    for (const Collective& event : process.collectives) {
      if (has_several_gpus && event.device != Collective::kOnHost &&
          !of_last_gpus.contains(&event) && directions.Of(event) == Direction::kCollective) {
        continue;
      }
      while (step != steps.end() && step->end_ps <= event.start_ps) ++step;
      if (step == steps.end()) break;
      if (event.end_ps > step->start_ps || event.start_ps == step->start_ps) {
        graph.calls.push_back({.event = &event, .lane = i, .end_ps = event.end_ps});
      }
    }
  }
}

void MeetInCollectives(const Matches& matches, JobGraph& graph) {
  absl::flat_hash_map<const Collective*, int> call_of;
  call_of.reserve(graph.calls.size());
  for (int i = 0; i < std::ssize(graph.calls); ++i) call_of[graph.calls[i].event] = i;
  for (const Matches::Match& match : matches.all()) {
    Meeting meeting{.has_root = match.has_root};
    for (const Arrival& arrival : matches.ArrivalsOf(match)) {
      const auto found = call_of.find(arrival.event);
      if (found != call_of.end()) meeting.calls.push_back(found->second);
    }
    if (meeting.calls.size() > 1) graph.meetings.push_back(std::move(meeting));
  }
}

// `needs_all` says that this member cannot leave before everyone has entered.
void MeasureWait(const Meeting& meeting, int index, int64_t shortest_ps, bool needs_all,
                 JobGraph& graph) {
  Call& call = graph.calls[index];
  const Interval own = graph.AlignedOf(index);
  const int64_t bound_ps = graph.clocks.BoundPs(call.lane, graph.calls[meeting.calls.back()].lane);
  const auto entered_ps = [&](int other) { return graph.AlignedOf(other).start_ps; };
  // One that stayed long, until about when another entered, waited for it whatever the clocks say.
  const int64_t slack_ps = bound_ps == 0 ? 0 : std::max(bound_ps, own.ps() / 4);
  const auto in_time =
      std::ranges::upper_bound(meeting.calls, own.end_ps + slack_ps, {}, entered_ps);
  const bool waits_for_all = in_time == meeting.calls.end() || (needs_all && bound_ps != 0);
  call.awaited =
      static_cast<int>(waits_for_all ? meeting.calls.size() : in_time - meeting.calls.begin());
  int64_t wait_ps = entered_ps(meeting.calls[call.awaited - 1]) - own.start_ps;
  if (waits_for_all && bound_ps != 0) {
    // All leave together, so the last to enter is the one that stays for the shortest time. That
    // needs no common clock, and is trusted as far as the clocks' bound allows.
    const int64_t by_length_ps = own.ps() - shortest_ps;
    wait_ps = bound_ps == kUnknownBound
                  ? by_length_ps
                  : std::clamp(by_length_ps, wait_ps - bound_ps, wait_ps + bound_ps);
  }
  call.wait_ps = std::clamp<int64_t>(wait_ps, 0, own.ps());
}

// A call on the host is recorded until its thread notices the end. A send is over once it has been
// received, and a collective once another member on the same host has left it. The rest is the
// rank's own time: it may be working, or waiting for a core.
void TrimHostCalls(const Profile& profile, const Meeting& meeting, Directions& directions,
                   JobGraph& graph) {
  const auto process_of = [&](const Call& call) { return graph.lanes[call.lane].process; };
  absl::flat_hash_map<int, int64_t> first_end_ps;  // By host.
  for (const int index : meeting.calls) {
    const Call& call = graph.calls[index];
    if (call.event->device != Collective::kOnHost || meeting.has_root) return;
    int64_t& end_ps =
        first_end_ps.try_emplace(profile.processes[process_of(call)].host, INT64_MAX).first->second;
    end_ps = std::min(end_ps, call.event->end_ps);
  }
  for (const int index : meeting.calls) {
    Call& call = graph.calls[index];
    int64_t over_ps = first_end_ps[profile.processes[process_of(call)].host];
    if (meeting.is_transfer) {
      const int other = meeting.calls[0] + meeting.calls[1] - index;
      const int64_t bound_ps = graph.clocks.BoundPs(call.lane, graph.calls[other].lane);
      if (directions.Of(*call.event) != Direction::kSend || bound_ps == kUnknownBound) continue;
      over_ps =
          call.end_ps + graph.AlignedOf(other).end_ps + bound_ps - graph.AlignedOf(index).end_ps;
    }
    call.end_ps = std::clamp(over_ps, call.event->start_ps + call.wait_ps, call.end_ps);
  }
}

}  // namespace

void FindMeetings(const Profile& profile, const Job& job, JobGraph& graph) {
  const Matches matches = MatchCollectives(profile, job);
  CollectCalls(profile, matches, graph);
  MeetInCollectives(matches, graph);
  graph.clocks = LaneClocks(profile, graph);
  MeetInTransfers(profile, graph);
  Directions directions(profile.names);
  for (int i = 0; i < std::ssize(graph.meetings); ++i) {
    Meeting& meeting = graph.meetings[i];
    std::ranges::stable_sort(meeting.calls, {},
                             [&](int call) { return graph.AlignedOf(call).start_ps; });
    int64_t shortest_ps = INT64_MAX;
    for (const int call : meeting.calls) {
      shortest_ps = std::min(shortest_ps, graph.calls[call].event->ps());
    }
    for (const int index : meeting.calls) {
      Call& call = graph.calls[index];
      const bool needs_all = !meeting.has_root && directions.Of(*call.event) != Direction::kSend;
      call.meeting = i;
      MeasureWait(meeting, index, shortest_ps, needs_all, graph);
    }
    TrimHostCalls(profile, meeting, directions, graph);
  }
  for (const Call& call : graph.calls) {
    graph.measured.transfer_ns.push_back(ToNs(call.end_ps - call.event->start_ps - call.wait_ps));
  }
}

}  // namespace planetrace::report
