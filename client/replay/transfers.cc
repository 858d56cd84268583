#include "client/replay/transfers.h"

#include <map>

#include "client/replay/meetings.h"
#include "proto/analysis/rank_list.h"

namespace planetrace::report {
namespace {

// Tells which lane is at the other end of a send or a receive.
class PeerFinder {
 public:
  PeerFinder(const Profile& profile, const JobGraph& graph) : profile_(profile) {
    for (int i = 0; i < std::ssize(graph.lanes); ++i) {
      const ProcessProfile& process = profile.processes[graph.lanes[i].process];
      by_rank_[process.rank] = i;
      for (const analysis::Group& group : process.groups) {
        if (group.own_rank >= 0) by_group_rank_[{group.communicator, group.own_rank}] = i;
      }
    }
  }

  int LaneOf(const Collective& event) {
    if (event.peer < 0) return kNone;
    if (event.members == kNoName) return Find(by_group_rank_, {event.communicator, event.peer});
    const auto [members, is_new] = members_.try_emplace(event.members);
    if (is_new) members->second = analysis::ParseRankList(profile_.names[event.members]);
    return event.peer < std::ssize(members->second) ? Find(by_rank_, members->second[event.peer])
                                                    : kNone;
  }

 private:
  template <typename Map>
  static int Find(const Map& lanes, const typename Map::key_type& key) {
    const auto found = lanes.find(key);
    return found == lanes.end() ? kNone : found->second;
  }

  const Profile& profile_;
  absl::flat_hash_map<int, int> by_rank_;
  absl::flat_hash_map<std::pair<uint64_t, int>, int> by_group_rank_;
  absl::flat_hash_map<NameId, std::vector<int>> members_;
};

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

// Whether the nth receive is that of the nth send. Lists of one length may still lack one at
// opposite ends of the window, and each receive then ends nearer to another send.
bool IsInOrder(const Channel& channel, int64_t bound_ps, const JobGraph& graph) {
  const size_t count = channel.sends.size();
  if (count != channel.receives.size()) return false;
  if (bound_ps == kUnknownBound) return true;
  size_t nearest = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto apart_ps = [&](size_t send) {
      return send < count ? std::abs(graph.AlignedOf(channel.sends[send]).end_ps -
                                     graph.AlignedOf(channel.receives[i]).end_ps)
                          : INT64_MAX;
    };
    if (apart_ps(i) <= std::min(apart_ps(i - 1), apart_ps(i + 1))) ++nearest;
  }
  return 4 * nearest >= 3 * count;
}

void PairChannel(const Channel& channel, int64_t bound_ps, JobGraph& graph) {
  const auto event = [&](int call) -> const Collective& { return *graph.calls[call].event; };
  const bool by_order = IsInOrder(channel, bound_ps, graph);
  size_t s = 0;
  size_t r = 0;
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
      const int64_t slack_ps = std::max<int64_t>(bound_ps, 0);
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
