#include "client/replay/unrecorded_meetings.h"

#include <map>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "client/replay/replay.h"
#include "client/scan/matching.h"

namespace planetrace::report {
namespace {

// Gaps end together if they do within this share of a step, and ten times as closely as they began.
constexpr double kTogetherShare = 0.002;
constexpr int64_t kMinTimesCloser = 10;
// A lane must be in such a meeting in one of this many steps, or it is chance.
constexpr size_t kMostStepsForEach = 4;

// Its times are on the common clock.
struct IdleGap : Interval {
  int lane = 0;
  int meeting = kNone;
};

// By lane, and then by start.
std::vector<IdleGap> UnexplainedGaps(const Profile& profile, const JobGraph& graph) {
  std::vector<IdleGap> gaps;
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    const Lane& lane = graph.lanes[i];
    const ProcessProfile& process = profile.processes[lane.process];
    if (process.gpus.size() != 1) continue;
    const TimeInCollectives in_calls(process);
    for (const Interval& gap : process.gpus[0].overlaps.gaps()) {
      const auto step = std::ranges::lower_bound(lane.steps, gap.end_ps, {}, &RankStep::end_ps);
      if (step != lane.steps.end() && step->start_ps <= gap.start_ps && in_calls.Within(gap) == 0) {
        gaps.push_back({graph.clocks.Align(i, gap), i});
      }
    }
  }
  return gaps;
}

// Lists of indexes into `gaps`.
std::vector<std::vector<size_t>> GapsThatEndTogether(const JobGraph& graph,
                                                     const std::vector<IdleGap>& gaps) {
  const auto together_ps = static_cast<int64_t>(kTogetherShare * 1000 * MeasuredStepNs(graph));
  std::vector<size_t> order(gaps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return gaps[i].end_ps; });
  std::vector<std::vector<size_t>> sets;
  std::vector<size_t> counts(graph.lanes.size());
  for (auto first = order.begin(); first != order.end();) {
    const auto end = std::find_if(first, order.end(), [&](size_t i) {
      return gaps[i].end_ps > gaps[*first].end_ps + together_ps;
    });
    std::vector<size_t> set(std::exchange(first, end), end);
    absl::flat_hash_set<int> lanes;
    std::erase_if(set, [&](size_t i) { return !lanes.insert(gaps[i].lane).second; });
    const auto [earliest, latest] =
        std::ranges::minmax(set, {}, [&](size_t i) { return gaps[i].start_ps; });
    const int64_t ends_ps = gaps[set.back()].end_ps - gaps[set.front()].end_ps;
    // Once lanes are known to meet like this, they also do in a step in which they come together.
    if (gaps[latest].start_ps - gaps[earliest].start_ps >
        std::max(together_ps, kMinTimesCloser * ends_ps)) {
      for (const size_t i : set) ++counts[gaps[i].lane];
    }
    sets.push_back(std::move(set));
  }
  for (std::vector<size_t>& set : sets) {
    std::erase_if(set, [&](size_t i) {
      const size_t count = counts[gaps[i].lane];
      return count < 2 || count * kMostStepsForEach < graph.lanes[gaps[i].lane].steps.size();
    });
  }
  std::erase_if(sets, [](const std::vector<size_t>& set) { return set.size() < 2; });
  return sets;
}

// If most of a role meets, the rest of it does too. One of those may go straight on to another
// wait, so that only the first part of its gap belongs to this meeting.
void AddRestOfRole(const JobGraph& graph, const std::vector<size_t>& set, int meeting,
                   std::vector<IdleGap>& gaps, std::vector<IdleGap>& parts) {
  std::map<int, size_t> counts;
  for (const size_t i : set) ++counts[graph.lanes[gaps[i].lane].role];
  const int64_t end_ps = gaps[set.back()].end_ps;
  for (const auto& [role, count] : counts) {
    if (2 * count <= graph.roles[role].lanes.size()) continue;
    for (const int lane : graph.roles[role].lanes) {
      const auto gap = std::ranges::upper_bound(
          gaps, std::pair(lane, end_ps), {},
          [](const IdleGap& other) { return std::pair(other.lane, other.end_ps); });
      if (gap == gaps.end() || gap->lane != lane || gap->start_ps >= end_ps) continue;
      parts.push_back({{std::exchange(gap->start_ps, end_ps), end_ps}, lane, meeting});
    }
  }
}

}  // namespace

void InferMeetings(const Profile& profile, JobGraph& graph) {
  std::vector<IdleGap> gaps = UnexplainedGaps(profile, graph);
  const size_t first_meeting = graph.meetings.size();
  std::vector<IdleGap> parts;
  for (const std::vector<size_t>& set : GapsThatEndTogether(graph, gaps)) {
    const auto meeting = static_cast<int>(graph.meetings.size());
    graph.meetings.emplace_back();
    for (const size_t i : set) parts.push_back({gaps[i], gaps[i].lane, meeting});
    AddRestOfRole(graph, set, meeting, gaps, parts);
  }
  std::ranges::sort(parts, {},
                    [](const IdleGap& part) { return std::pair(part.lane, part.start_ps); });
  for (const IdleGap& part : parts) {
    const int64_t shift_ps = graph.clocks.Align(part.lane, {}).start_ps;
    const Interval own{part.start_ps - shift_ps, part.end_ps - shift_ps};
    graph.meetings[part.meeting].calls.push_back(static_cast<int>(graph.calls.size()));
    graph.calls.push_back({.event = &graph.inferred.emplace_back(Collective{own}),
                           .lane = part.lane,
                           .meeting = part.meeting,
                           .end_ps = own.end_ps,
                           .blocked_ps = part.ps()});
  }
  graph.measured.transfer_ns.resize(graph.calls.size());
  for (Meeting& meeting : std::span(graph.meetings).subspan(first_meeting)) {
    std::ranges::sort(meeting.calls, {}, [&](int call) { return graph.AlignedOf(call).start_ps; });
    const int64_t last_ps = graph.AlignedOf(meeting.calls.back()).start_ps;
    for (const int index : meeting.calls) {
      Call& call = graph.calls[index];
      call.awaited = static_cast<int>(meeting.calls.size());
      call.wait_ps = std::min(last_ps - graph.AlignedOf(index).start_ps, call.blocked_ps);
      graph.measured.transfer_ns[index] = ToNs(call.blocked_ps - call.wait_ps);
    }
  }
}

}  // namespace planetrace::report
