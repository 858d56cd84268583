#include "client/replay/transfers.h"

#include <map>
#include <optional>

#include "client/replay/meetings.h"
#include "proto/analysis/rank_list.h"

namespace planetrace::report {
namespace {

template <typename Map>
int LaneIn(const Map& lanes, const typename Map::key_type& key) {
  const auto found = lanes.find(key);
  return found == lanes.end() ? kNone : found->second;
}

// What one lane sends to another through one communicator, and what that one receives, by start.
struct Channel {
  std::vector<int> sends;
  std::vector<int> receives;
};

void AddPair(int first, int second, JobGraph& graph) {
  graph.calls[first].meeting = graph.calls[second].meeting =
      static_cast<int>(graph.meetings.size());
  graph.meetings.push_back({{first, second}, /*is_transfer=*/true});
}

// The nth receive is that of send n + lead, since the window cuts off a few at either end. The two
// ends of a transfer finish together, so the right lead is the one with which they are always
// equally far apart, whatever the clocks' error. There is none if no lead stands out.
std::optional<int> LeadOfSends(const Channel& channel, const JobGraph& graph) {
  constexpr int kMaxLead = 8;
  constexpr int kMaxTried = 64;
  constexpr int kMinTried = 3;
  constexpr double kMinTimesCloser = 4;
  const auto sends = static_cast<int>(channel.sends.size());
  const auto receives = static_cast<int>(channel.receives.size());
  std::vector<std::pair<double, int>> spreads_ps;
  for (int lead = -kMaxLead; lead <= kMaxLead; ++lead) {
    const int first = std::max(0, -lead);
    const int end = std::min(receives, sends - lead);
    if (end - first < std::max(kMinTried, std::max(sends, receives) / 2)) continue;
    std::vector<double> apart_ps;
    for (int i = first; i < end; i += 1 + (end - first) / kMaxTried) {
      apart_ps.push_back(static_cast<double>(graph.calls[channel.receives[i]].event->end_ps -
                                             graph.calls[channel.sends[i + lead]].event->end_ps));
    }
    std::ranges::sort(apart_ps);
    const size_t outliers = apart_ps.size() / 20;
    spreads_ps.emplace_back(apart_ps[apart_ps.size() - 1 - outliers] - apart_ps[outliers], lead);
  }
  std::ranges::sort(spreads_ps);
  if (spreads_ps.size() < 2 || kMinTimesCloser * spreads_ps[0].first >= spreads_ps[1].first)
    return std::nullopt;
  return spreads_ps[0].second;
}

void PairChannel(const Channel& channel, int64_t bound_ps, JobGraph& graph) {
  const auto event = [&](int call) -> const Collective& { return *graph.calls[call].event; };
  const std::optional<int> lead = LeadOfSends(channel, graph);
  // With no clock to trust either, lists of one length are paired as they are.
  const bool by_order =
      lead || (bound_ps == kUnknownBound && channel.sends.size() == channel.receives.size());
  size_t s = std::max(0, lead.value_or(0));
  size_t r = std::max(0, -lead.value_or(0));
  while (s < channel.sends.size() && r < channel.receives.size()) {
    const Collective& send = event(channel.sends[s]);
    const Collective& receive = event(channel.receives[r]);
    // Only gloo gives both ends of a transfer one number.
    const bool has_numbers = send.device == Collective::kOnHost &&
                             send.sequence != Collective::kNoSequence &&
                             receive.sequence != Collective::kNoSequence;
    bool send_is_alone = has_numbers && send.sequence < receive.sequence;
    bool receive_is_alone = has_numbers && receive.sequence < send.sequence;
    if (!has_numbers && !by_order) {
      // With no bound, the clocks are still trusted to within a part of the longer call.
      const int64_t slack_ps =
          bound_ps == kUnknownBound ? std::max(send.ps(), receive.ps()) / 4 : bound_ps;
      const Interval sent = graph.AlignedOf(channel.sends[s]);
      const Interval received = graph.AlignedOf(channel.receives[r]);
      receive_is_alone = received.end_ps + slack_ps < sent.start_ps;
      if (s + 1 < channel.sends.size() && sent.end_ps < received.start_ps + slack_ps) {
        const Interval next = graph.AlignedOf(channel.sends[s + 1]);
        send_is_alone =
            !receive_is_alone && next.start_ps <= received.end_ps + slack_ps &&
            std::abs(next.end_ps - received.end_ps) < std::abs(sent.end_ps - received.end_ps);
      }
    }
    if (!send_is_alone && !receive_is_alone) AddPair(channel.sends[s], channel.receives[r], graph);
    if (!receive_is_alone) ++s;
    if (!send_is_alone) ++r;
  }
}

// NCCL runs a send and a receive that are issued together as one kernel, which is labelled with
// only one of them, or with neither. Two such kernels of one communicator that end together are
// taken to be each other's partners.
void PairByEnds(std::vector<int>& calls, JobGraph& graph) {
  constexpr int64_t kPartOfLength = 4;
  std::ranges::sort(calls, {}, [&](int call) { return graph.AlignedOf(call).end_ps; });
  for (size_t i = 0; i + 1 < calls.size(); ++i) {
    const Call& first = graph.calls[calls[i]];
    const Call& second = graph.calls[calls[i + 1]];
    const int64_t bound_ps = graph.clocks.BoundPs(first.lane, second.lane);
    const int64_t apart_ps =
        graph.AlignedOf(calls[i + 1]).end_ps - graph.AlignedOf(calls[i]).end_ps;
    const int64_t shorter_ps = std::min(first.event->ps(), second.event->ps());
    if (first.lane != second.lane &&
        apart_ps <= std::max<int64_t>(bound_ps, 0) + shorter_ps / kPartOfLength) {
      AddPair(calls[i], calls[i + 1], graph);
      ++i;
    }
  }
}

}  // namespace

PeerFinder::PeerFinder(const Profile& profile, const JobGraph& graph) : profile_(profile) {
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    const ProcessProfile& process = profile.processes[graph.lanes[i].process];
    by_rank_[process.rank] = i;
    for (const analysis::Group& group : process.groups) {
      if (group.own_rank >= 0) by_group_rank_[{group.communicator, group.own_rank}] = i;
    }
  }
}

int PeerFinder::LaneOf(const Collective& event) {
  if (event.peer < 0) return kNone;
  if (event.members == kNoName) return LaneIn(by_group_rank_, {event.communicator, event.peer});
  const auto [members, is_new] = members_.try_emplace(event.members);
  if (is_new) members->second = analysis::ParseRankList(profile_.names[event.members]);
  return event.peer < std::ssize(members->second) ? LaneIn(by_rank_, members->second[event.peer])
                                                  : kNone;
}

void MeetInTransfers(const Profile& profile, JobGraph& graph) {
  Directions directions(profile.names);
  PeerFinder peers(profile, graph);
  std::map<std::tuple<int, int, uint64_t>, Channel> channels;  // By sender and receiver.
  std::vector<int> transfers;
  for (int i = 0; i < std::ssize(graph.calls); ++i) {
    const Call& call = graph.calls[i];
    const Direction direction = directions.Of(*call.event);
    if (direction == Direction::kCollective) continue;
    transfers.push_back(i);
    const int peer = peers.LaneOf(*call.event);
    if (peer == kNone || peer == call.lane) continue;
    if (direction == Direction::kSend) {
      channels[{call.lane, peer, call.event->communicator}].sends.push_back(i);
    } else if (direction == Direction::kReceive) {
      channels[{peer, call.lane, call.event->communicator}].receives.push_back(i);
    }
  }
  for (const auto& [key, channel] : channels) {
    PairChannel(channel, graph.clocks.BoundPs(std::get<0>(key), std::get<1>(key)), graph);
  }
  // Only transfers may join the hosts of one stage with those of the next.
  if (!channels.empty()) graph.clocks = LaneClocks(profile, graph);
  // By communicator, and by the two lanes if the call names its peer.
  std::map<std::tuple<uint64_t, int, int>, std::vector<int>> left;
  for (const int i : transfers) {
    const Call& call = graph.calls[i];
    if (call.meeting != kNone || call.event->communicator == 0 || call.event->device < 0) continue;
    const int peer = peers.LaneOf(*call.event);
    const int own = peer == kNone ? kNone : call.lane;
    left[{call.event->communicator, std::min(own, peer), std::max(own, peer)}].push_back(i);
  }
  for (auto& [key, calls] : left) PairByEnds(calls, graph);
}

}  // namespace planetrace::report
