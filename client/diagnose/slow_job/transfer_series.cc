#include "client/diagnose/slow_job/transfer_series.h"

#include <cmath>

#include "client/replay/transfers.h"
#include "proto/scan/call_pattern.h"

namespace planetrace::report {
namespace {

using SeriesByKind = std::map<TransferKind, SeriesByGroup>;

// Adds a transfer among `lanes` to its series. Returns null if it says nothing about a link.
Series* AddTransfer(const Mending& mending, const Collective& event, NameId name,
                    std::vector<int> lanes, double ns, SeriesByKind& kinds) {
  const auto host_of = [&](int lane) {
    return mending.profile().processes[mending.graph().lanes[lane].process].host;
  };
  const bool spans_hosts =
      std::ranges::any_of(lanes, [&](int lane) { return host_of(lane) != host_of(lanes[0]); });
  if (event.device == Collective::kOnHost && (event.bytes < kMinHostBytes || !spans_hosts)) {
    return nullptr;
  }
  if (event.bytes <= 0 || ns <= 0) return nullptr;
  std::ranges::sort(lanes);
  // Links inside a host are faster than those between hosts.
  Series& series = kinds[{name, event.bytes, lanes.size(), spans_hosts ? 2U : 1U}][lanes];
  series.ns.push_back(ns);
  return &series;
}

SeriesByKind SortMeetings(const Mending& mending) {
  const JobGraph& graph = mending.graph();
  SeriesByKind kinds;
  for (int i = 0; i < std::ssize(graph.meetings); ++i) {
    const Meeting& meeting = graph.meetings[i];
    std::vector<int> lanes;
    double ns = INFINITY;
    NameId name = UINT32_MAX;  // The two ends of a transfer differ in it.
    for (const int index : meeting.calls) {
      const Call& call = graph.calls[index];
      lanes.push_back(call.lane);
      name = std::min(name, call.event->name);
      if (call.awaited == std::ssize(meeting.calls))
        ns = std::min(ns, mending.times().transfer_ns[index]);
    }
    const Collective& event = *graph.calls[meeting.calls[0]].event;
    if (Series* series = AddTransfer(mending, event, name, std::move(lanes), ns, kinds)) {
      series->meetings.push_back(i);
      ++series->count;
    }
  }
  return kinds;
}

// The members of one group, with the fastest that any of them has of one kind of call.
struct FoldedGroup {
  std::vector<int> lanes;
  Folding::Repeated fastest;
  NameId name = UINT32_MAX;
  int size = 2;
};

SeriesByKind SortFoldedCalls(const Mending& mending) {
  const JobGraph& graph = mending.graph();
  const Profile& profile = mending.profile();
  Directions directions(profile.names);
  PeerFinder peers(profile, graph);
  // By communicator, size and name; or for a transfer, by the two lanes in place of the name.
  std::map<std::tuple<uint64_t, int64_t, NameId, std::pair<int, int>>, FoldedGroup> groups;
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    for (const Folding::Repeated& kind : graph.lanes[i].folding.heaviest) {
      const Collective& call = kind.shortest;
      const bool is_transfer = directions.Of(call) != Direction::kCollective;
      const int peer = is_transfer ? peers.LaneOf(call) : i;
      if (peer == kNone) continue;
      const std::pair pair(std::min(i, peer), std::max(i, peer));
      FoldedGroup& group = groups[{call.communicator, call.bytes, is_transfer ? kNoName : call.name,
                                   is_transfer ? pair : std::pair(0, 0)}];
      if (group.lanes.empty() || call.ps() < group.fastest.shortest.ps()) group.fastest = kind;
      if (group.lanes.empty() || group.lanes.back() != i) group.lanes.push_back(i);
      group.name = std::min(group.name, call.name);
      const auto& own = profile.processes[graph.lanes[i].process].groups;
      const auto found = std::ranges::find(own, call.communicator, &analysis::Group::communicator);
      if (!is_transfer && found != own.end()) group.size = std::max(group.size, found->size);
    }
  }
  SeriesByKind kinds;
  for (auto& [key, group] : groups) {
    // The member that comes last may be among those that do not list it.
    if (std::ssize(group.lanes) < group.size) continue;
    const Collective& call = group.fastest.shortest;
    Series* series =
        AddTransfer(mending, call, group.name, std::move(group.lanes), ToNs(call.ps()), kinds);
    if (series != nullptr) series->count += group.fastest.count;
  }
  return kinds;
}

}  // namespace

double StepsWithCalls(const Mending& mending, int lane) {
  const ProcessProfile& process = mending.profile().processes[mending.graph().lanes[lane].process];
  // The history's part of a session has no GPU's transfers. The cut steps make up about one more.
  return static_cast<double>(1 + std::ranges::count_if(process.steps, [&](const Step& step) {
                               return process.gpus.empty() ||
                                      step.end_ps > process.history_until_ps;
                             }));
}

double FoldedTransfersNs(const Mending& mending) {
  const std::vector<Lane>& lanes = mending.graph().lanes;
  double ns = 0;
  for (int i = 0; i < std::ssize(lanes); ++i) {
    double own_ns = 0;
    for (const Folding::Repeated& kind : lanes[i].folding.heaviest) {
      own_ns += ToNs(kind.shortest.ps()) * static_cast<double>(kind.count);
    }
    ns += own_ns / StepsWithCalls(mending, i);
  }
  return ns / static_cast<double>(lanes.size());
}

SeriesByKind SortTransfers(const Mending& mending) {
  return mending.graph().is_folded ? SortFoldedCalls(mending) : SortMeetings(mending);
}

}  // namespace planetrace::report
