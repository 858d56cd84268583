#include "client/replay/stretches.h"

#include "client/scan/pipelines.h"

namespace planetrace::report {

void FindStretches(const Profile& profile, const JobGraph& graph, std::span<const Call> calls,
                   std::span<const int> closed_segments, Lane& lane) {
  if (graph.basis != JobGraph::Basis::kMeetings) {
    for (const RankStep& step : lane.steps) lane.stretches.push_back({step});
    return;
  }
  std::vector<int64_t> ends_ps = IterationEnds(profile, profile.processes[lane.process]);
  // A collective that comes only every few steps would leave too few alike.
  if (2 * ends_ps.size() < lane.steps.size()) {
    ends_ps = {lane.steps[0].start_ps};
    for (const RankStep& step : lane.steps) ends_ps.push_back(step.end_ps);
  }
  std::vector<std::pair<int, Stretch::Place>> entries;  // Each with the segment that it ends.
  absl::flat_hash_map<NameId, int> counts;
  auto end_ps = std::ranges::lower_bound(ends_ps, lane.steps[0].start_ps);
  bool is_in_whole_iteration = false;
  for (const Call& call : calls) {
    for (; end_ps != ends_ps.end() && *end_ps <= call.event->start_ps; ++end_ps) {
      counts.clear();
      is_in_whole_iteration = true;
    }
    const NameId name = call.event->name;
    entries.emplace_back(closed_segments[&call - graph.calls.data()],
                         Stretch::Place(name, is_in_whole_iteration ? counts[name]++ : kNone));
  }
  std::ranges::sort(entries);
  for (size_t i = 1; i < entries.size(); ++i) {
    const auto& [segment, place] = entries[i];
    const int first = entries[i - 1].first + 1;
    if (place.second != kNone) lane.stretches.push_back({{first, segment + 1 - first}, place});
  }
}

}  // namespace planetrace::report
