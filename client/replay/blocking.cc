#include "client/replay/blocking.h"

#include "absl/container/flat_hash_set.h"
#include "client/replay/meetings.h"
#include "client/scan/matching.h"

namespace planetrace::report {
namespace {

// Past both of these shares, waits with no known partner are too many to replay one by one.
constexpr double kMaxUnpairedShareOfWaits = 0.25;
constexpr double kMaxUnpairedShareOfTime = 0.05;

// A GPU that idled for more than one in this many parts of a call was waiting for it.
constexpr int64_t kHiddenIdleParts = 10;

// Where a call stands among its lane's.
struct Place {
  int ordinal = 0;             // In its step.
  int64_t last_entry_ps = 0;   // The start of the last call that was entered while it was open.
  bool is_overtaken = false;   // That is another call.
  bool outlasts_step = false;  // It is the step's last.
};

std::vector<Place> PlaceCalls(JobGraph& graph) {
  std::vector<Place> places(graph.calls.size());
  const auto start_ps = [](const Call& call) { return call.event->start_ps; };
  for (int i = 0; i < std::ssize(graph.lanes); ++i) {
    const std::span<const Call> calls = CallsOfLane(graph.calls, i);
    auto first = calls.begin();
    for (RankStep& step : graph.lanes[i].steps) {
      const auto end = std::ranges::lower_bound(first, calls.end(), step.end_ps, {}, start_ps);
      step.calls = static_cast<int>(end - first);
      for (auto call = first; call != end; ++call) {
        const auto last =
            std::ranges::lower_bound(call + 1, calls.end(), call->end_ps, {}, start_ps) - 1;
        places[&*call - graph.calls.data()] = {static_cast<int>(call - first), start_ps(*last),
                                               last != call, last + 1 >= end};
      }
      first = end;
    }
  }
  return places;
}

void BlockCalls(const Profile& profile, const std::vector<Place>& places, JobGraph& graph) {
  // A call that the next of its own kind overtook once is asynchronous always, as every gradient
  // bucket but the last is.
  absl::flat_hash_set<std::tuple<int, int, NameId>> asynchronous;
  const auto kind_of = [&](size_t i) {
    const Call& call = graph.calls[i];
    return std::tuple(graph.lanes[call.lane].role, places[i].ordinal, call.event->name);
  };
  absl::flat_hash_map<std::tuple<int, uint64_t, NameId>, size_t> latest;
  for (size_t i = 0; i < places.size(); ++i) {
    const Call& call = graph.calls[i];
    const auto [before, is_first] =
        latest.try_emplace({call.lane, call.event->communicator, call.event->name}, i);
    const size_t last = std::exchange(before->second, i);
    if (!is_first && call.event->start_ps < graph.calls[last].end_ps)
      asynchronous.insert(kind_of(last));
  }
  Directions directions(profile.names);
  for (size_t i = 0; i < places.size(); ++i) {
    Call& call = graph.calls[i];
    const Collective& event = *call.event;
    const Place& place = places[i];
    int64_t from_ps = place.last_entry_ps;
    if (event.device != Collective::kOnHost) {
      const Exposure exposure =
          ExposureOf(profile.processes[graph.lanes[call.lane].process], event);
      from_ps = event.end_ps - exposure.idle_ps;
      call.is_hidden = exposure.work_until_ps > event.end_ps &&
                       exposure.idle_ps <= event.ps() / kHiddenIdleParts;
    } else if (directions.Of(event) == Direction::kCollective) {
      call.is_hidden = !place.outlasts_step && asynchronous.contains(kind_of(i));
    } else if (place.is_overtaken && event.start_ps + call.wait_ps <= from_ps) {
      // gloo's transfer lasts until the job asks for its end, however soon it was done.
      call.is_hidden = true;
      graph.measured.transfer_ns[i] = 0;
    }
    if (!call.is_hidden) call.blocked_ps = call.end_ps - std::max(from_ps, event.start_ps);
  }
}

JobGraph::Basis BasisOf(const JobGraph& graph) {
  if (graph.calls.empty()) return JobGraph::Basis::kSteps;
  SumPs time_ps = 0;
  for (const Lane& lane : graph.lanes) {
    for (const RankStep& step : lane.steps) time_ps += step.ps();
  }
  SumPs blocked_ps = 0;
  SumPs unpaired_ps = 0;
  size_t instants = 0;
  for (const Call& call : graph.calls) {
    blocked_ps += call.blocked_ps;
    if (call.meeting == kNone) unpaired_ps += call.blocked_ps;
    if (call.event->ps() == 0) ++instants;
  }
  if (2 * instants > graph.calls.size()) return JobGraph::Basis::kEntries;
  const bool is_mostly_unpaired = ToNs(unpaired_ps) > kMaxUnpairedShareOfWaits * ToNs(blocked_ps) &&
                                  ToNs(unpaired_ps) > kMaxUnpairedShareOfTime * ToNs(time_ps);
  return is_mostly_unpaired || graph.meetings.empty() ? JobGraph::Basis::kWaits
                                                      : JobGraph::Basis::kMeetings;
}

// With no ends, all that shows is who enters a step's first collective early. It must wait that
// long for the last, somewhere in the step. Later collectives would show the same delay again.
void BlockEarlyEntries(const Profile& profile, const std::vector<Place>& places, JobGraph& graph) {
  for (size_t i = 0; i < places.size(); ++i) {
    Call& call = graph.calls[i];
    if (places[i].ordinal != 0 || call.meeting == kNone || call.event->ps() > 0) continue;
    const Meeting& meeting = graph.meetings[call.meeting];
    const Call& last = graph.calls[meeting.calls.back()];
    const int64_t bound_ps =
        ClockBoundPs(profile, graph.lanes[call.lane].process, graph.lanes[last.lane].process);
    if (bound_ps == kUnknownBound || meeting.is_transfer) continue;
    call.wait_ps = std::max<int64_t>(0, last.event->start_ps - call.event->start_ps - bound_ps);
  }
}

// A GPU's call that the window cuts is not in the list, though it may reach into a whole step.
void MarkCutEnds(const ProcessProfile& process, Lane& lane) {
  const std::vector<Collective>& calls = process.collectives;
  if (process.is_imported || calls.empty() || calls[0].device == Collective::kOnHost ||
      std::ssize(lane.steps) <= kEnoughSteps) {
    return;
  }
  if (calls.front().start_ps > lane.steps.front().start_ps) lane.steps.front().has_gaps = true;
  if (calls.back().end_ps < lane.steps.back().end_ps) lane.steps.back().has_gaps = true;
}

// How many calls a lane of the role should have in each step: as many as most of them do.
std::vector<double> UsualCallsOf(const Profile& profile, const JobGraph& graph, const Role& role) {
  std::vector<std::vector<double>> counts(graph.step_count);
  for (const int lane : role.lanes) {
    for (const RankStep& step : graph.lanes[lane].steps) counts[step.index].push_back(step.calls);
  }
  std::vector<double> usual;
  usual.reserve(counts.size());
  for (std::vector<double>& in_step : counts) usual.push_back(Median(std::move(in_step)));
  // A lane that has dropped events, and has no peers, can go only by its own other steps.
  if (role.lanes.size() == 1 && profile.processes[graph.lanes[role.lanes[0]].process].dropped > 0) {
    std::ranges::fill(usual, Median(usual));
  }
  return usual;
}

// Marks the steps that have fewer calls than `usual` says.
void MarkMissingCalls(const ProcessProfile& process, const std::vector<double>& usual, Lane& lane) {
  // Calls on a GPU fall into other steps as the host runs further ahead or less far, so there a
  // count says nothing unless events are known to be lost.
  if (process.dropped == 0 && !process.gpus.empty()) return;
  std::vector<double> own;
  own.reserve(lane.steps.size());
  for (const RankStep& step : lane.steps) own.push_back(step.calls);
  // A rank may have fewer calls than its peers in every step, by design.
  const double own_usual = process.dropped > 0 ? INFINITY : Median(std::move(own));
  const auto surplus = [&](size_t i) {
    return i < lane.steps.size() ? lane.steps[i].calls - usual[lane.steps[i].index] : 0;
  };
  for (size_t i = 0; i < lane.steps.size(); ++i) {
    // A call that has only moved into the step before or after is not missing.
    const double moved = std::max(0.0, surplus(i - 1)) + std::max(0.0, surplus(i + 1));
    lane.steps[i].has_gaps = surplus(i) + moved < 0 && lane.steps[i].calls < own_usual;
  }
}

void MarkGaps(const Profile& profile, JobGraph& graph) {
  for (const Role& role : graph.roles) {
    const std::vector<double> usual = UsualCallsOf(profile, graph, role);
    for (const int index : role.lanes) {
      Lane& lane = graph.lanes[index];
      MarkMissingCalls(profile.processes[lane.process], usual, lane);
      MarkCutEnds(profile.processes[lane.process], lane);
    }
  }
}

}  // namespace

void FindBlocking(const Profile& profile, JobGraph& graph) {
  const std::vector<Place> places = PlaceCalls(graph);
  BlockCalls(profile, places, graph);
  graph.basis = BasisOf(graph);
  if (graph.basis == JobGraph::Basis::kEntries) BlockEarlyEntries(profile, places, graph);
  MarkGaps(profile, graph);
}

}  // namespace planetrace::report
