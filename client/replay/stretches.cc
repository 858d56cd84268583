#include "client/replay/stretches.h"

#include "absl/container/flat_hash_set.h"
#include "proto/scan/call_pattern.h"

namespace planetrace::report {
namespace {

// Sets the place of each of the lane's calls. Those before its first whole iteration get kNone.
void PlaceInIterations(const Profile& profile, const Lane& lane, std::span<const Call> calls,
                       std::span<Stretch::Place> places) {
  std::vector<int64_t> ends_ps = IterationEnds(profile, profile.processes[lane.process]);
  // A collective that comes only every few steps would leave too few alike.
  if (2 * ends_ps.size() < lane.steps.size()) {
    ends_ps = {lane.steps[0].start_ps};
    for (const RankStep& step : lane.steps) ends_ps.push_back(step.end_ps);
  }
  absl::flat_hash_map<NameId, int> counts;
  auto end_ps = std::ranges::lower_bound(ends_ps, lane.steps[0].start_ps);
  bool is_in_whole_iteration = false;
  for (size_t i = 0; i < calls.size(); ++i) {
    for (; end_ps != ends_ps.end() && *end_ps <= calls[i].event->start_ps; ++end_ps) {
      counts.clear();
      is_in_whole_iteration = true;
    }
    const NameId name = calls[i].event->name;
    places[i] = {name, is_in_whole_iteration ? counts[name]++ : kNone};
  }
}

void CutAtCalls(const Profile& profile, std::span<const CallEntry> entries, JobGraph& graph) {
  const std::span<const Call> recorded = graph.RecordedCalls();
  std::vector<Stretch::Place> places(recorded.size());
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    const std::span<const Call> calls = CallsOfLane(recorded, i);
    PlaceInIterations(profile, graph.lanes[i], calls,
                      std::span(places).subspan(calls.data() - recorded.data()));
  }
  // A call that is queued in some steps is entered at no fixed point of the work, so it ends none.
  absl::flat_hash_set<std::pair<int, Stretch::Place>> floating;
  const auto key_of = [&](size_t call) {
    return std::pair(graph.lanes[recorded[call].lane].role, places[call]);
  };
  for (size_t i = 0; i < recorded.size(); ++i) {
    if (entries[i].is_queued) floating.insert(key_of(i));
  }
  std::vector<std::pair<int, size_t>> ends;  // Each segment that ends a stretch, with its call.
  for (size_t i = 0; i < recorded.size(); ++i) {
    if (places[i].second != kNone && !floating.contains(key_of(i)))
      ends.emplace_back(entries[i].segment, i);
  }
  std::ranges::sort(ends);
  for (size_t i = 1; i < ends.size(); ++i) {
    const auto [segment, call] = ends[i];
    if (recorded[ends[i - 1].second].lane != recorded[call].lane) continue;
    const int first = ends[i - 1].first + 1;
    graph.lanes[recorded[call].lane].stretches.push_back(
        {{first, segment + 1 - first}, places[call]});
  }
}

}  // namespace

void FindStretches(const Profile& profile, std::span<const CallEntry> entries, JobGraph& graph) {
  if (graph.basis == JobGraph::Basis::kMeetings) CutAtCalls(profile, entries, graph);
  // Where calls give too few fixed points, a whole step is one stretch.
  for (Lane& lane : graph.lanes) {
    if (2 * lane.stretches.size() >= lane.steps.size()) continue;
    lane.stretches.clear();
    for (const RankStep& step : lane.steps) lane.stretches.push_back({step});
  }
}

}  // namespace planetrace::report
