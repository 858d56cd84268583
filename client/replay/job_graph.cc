#include "client/replay/job_graph.h"

#include <map>
#include <numeric>

#include "client/replay/blocking.h"
#include "client/replay/lanes.h"
#include "client/replay/meetings.h"
#include "client/replay/replay.h"
#include "client/replay/roles.h"
#include "client/replay/stretches.h"
#include "client/replay/unrecorded_meetings.h"
#include "client/scan/matching.h"
#include "proto/scan/call_folding.h"

namespace planetrace::report {
namespace {

// A kernel that starts this soon after the one before it on its communicator was queued behind it.
constexpr int64_t kQueuedWithinPs = 50'000'000;

// Each mending that is tried goes through all of a graph's calls, and so many take a few seconds.
constexpr size_t kMostCallsReplayed = 500'000;

// Something that happens on a lane. At one time, they come in the order of their kinds.
struct Point {
  enum Kind : uint8_t { kLeave, kStepEnd, kEnter, kLeaveAtOnce };

  int64_t time_ps = 0;
  Kind kind = kLeave;
  int index = 0;  // Of the call, or of the step in its lane.

  bool operator<(const Point& other) const {
    return std::tie(time_ps, kind, index) < std::tie(other.time_ps, other.kind, other.index);
  }
};

// Says how much of any stretch a lane was working. Stretches must be asked for in order.
class WorkMeter {
 public:
  WorkMeter(const std::vector<RankStep>& steps, std::vector<Interval> blocked) {
    std::ranges::sort(blocked, {}, &Interval::start_ps);
    auto wait = blocked.begin();
    int64_t free_from_ps = INT64_MIN;
    for (const RankStep& step : steps) {
      free_from_ps = std::max(free_from_ps, step.start_ps);
      for (; wait != blocked.end() && wait->start_ps < step.end_ps; ++wait) {
        if (wait->start_ps > free_from_ps) work_.push_back({free_from_ps, wait->start_ps});
        free_from_ps = std::max(free_from_ps, wait->end_ps);
      }
      if (free_from_ps < step.end_ps) work_.push_back({free_from_ps, step.end_ps});
    }
  }

  // Since the last call.
  double NsUntil(int64_t time_ps) {
    int64_t ps = 0;
    for (; at_ < work_.size(); ++at_) {
      ps += work_[at_].OverlapPs(read_until_ps_, time_ps);
      if (work_[at_].end_ps > time_ps) break;
    }
    read_until_ps_ = time_ps;
    return ToNs(ps);
  }

 private:
  std::vector<Interval> work_;
  size_t at_ = 0;
  int64_t read_until_ps_ = INT64_MIN;
};

// When in its step a rank waited is not known, and does not matter where ranks meet once a step.
std::vector<Interval> FoldedWaits(const Lane& lane) {
  const std::vector<int64_t>& waited_ps = lane.folding.waited_ps;
  std::vector<Interval> waits;
  waits.reserve(lane.steps.size());
  for (const RankStep& step : lane.steps) {
    if (step.step == kNone) continue;
    waits.push_back({std::max(step.start_ps, step.end_ps - waited_ps[step.step]), step.end_ps});
  }
  return waits;
}

// Whether the lanes' collectives have ends, as NCCL's do not in a history.
bool ShowsWaits(const JobGraph& graph) {
  return std::ranges::any_of(graph.lanes, [](const Lane& lane) {
    return std::ranges::any_of(FoldedWaits(lane), [](auto& wait) { return wait.ps() > 0; });
  });
}

class GraphBuilder {
 public:
  GraphBuilder(const Profile& profile, JobGraph& graph)
      : profile_(profile),
        graph_(graph),
        directions_(profile.names),
        links_(graph.calls.size()),
        recorded_(graph.RecordedCalls().size()),
        entries_(recorded_) {}

  void AddLane(int index) {
    Lane& lane = graph_.lanes[index];
    std::vector<Interval> blocked;
    std::vector<Point> points;
    points.reserve(lane.steps.size());
    for (int i = 0; i < std::ssize(lane.steps); ++i) {
      points.push_back({lane.steps[i].end_ps, Point::kStepEnd, i});
    }
    if (graph_.is_folded) blocked = FoldedWaits(lane);
    const std::span<const Call> all = graph_.calls;
    for (const std::span<const Call> part : {all.first(recorded_), all.subspan(recorded_)}) {
      const std::span<const Call> calls = CallsOfLane(part, index);
      for (const Call& call : calls) {
        const Collective& event = *call.event;
        blocked.push_back(event.ps() > 0 ? Interval{call.end_ps - call.blocked_ps, call.end_ps}
                                         : Interval{event.start_ps, event.start_ps + call.wait_ps});
      }
      if (graph_.basis == JobGraph::Basis::kMeetings) AddPointsOfCalls(lane, calls, points);
    }
    std::sort(points.begin(), points.end());
    AddNodes(points, WorkMeter(lane.steps, std::move(blocked)), lane);
  }

  const std::vector<CallEntry>& entries() const { return entries_; }

  // Ties the lanes together. A chain of nodes for each meeting says when its first k have entered.
  void JoinInMeetings() {
    for (int i = 0; i < std::ssize(links_); ++i) {
      Links& own = links_[i];
      if (own.queued_behind == kNone) continue;
      own.entered = Add({.after_work = own.entered,
                         .call = own.queued_behind,
                         .measured_ps = graph_.calls[i].event->start_ps});
    }
    for (Links& own : links_) own.ready = own.entered;
    std::vector<int> chain;
    for (const Meeting& meeting : graph_.meetings) {
      chain.clear();
      for (const int call : meeting.calls) {
        const int entered = links_[call].entered;
        chain.push_back(
            chain.empty() ? entered : Add({.after_work = chain.back(), .after_transfer = entered}));
      }
      for (const int call : meeting.calls)
        links_[call].ready = chain[graph_.calls[call].awaited - 1];
    }
    for (ReplayNode& node : graph_.nodes) {
      if (node.call != kNone) node.after_transfer = links_[node.call].ready;
    }
  }

  // Ties the lanes together by one meeting at the end of each step. What a step takes beyond the
  // longest work in it is that meeting's transfer time.
  void JoinAtStepEnds() {
    std::vector<std::vector<RankStep*>> by_index(graph_.step_count);
    for (Lane& lane : graph_.lanes) {
      for (RankStep& step : lane.steps) by_index[step.index].push_back(&step);
    }
    graph_.calls.clear();
    graph_.meetings.clear();
    graph_.measured.transfer_ns.clear();
    for (const std::vector<RankStep*>& steps : by_index) {
      std::vector<double> lengths_ns;
      double longest_ns = 0;
      int all_done = kNone;
      for (const RankStep* step : steps) {
        lengths_ns.push_back(ToNs(step->ps()));
        longest_ns = std::max(longest_ns, graph_.measured.TotalOf(*step));
        const int done = graph_.nodes[step->end_node].after_work;
        all_done = all_done == kNone ? done : Add({.after_work = all_done, .after_transfer = done});
      }
      for (const RankStep* step : steps) {
        graph_.nodes[step->end_node].after_transfer = all_done;
        graph_.nodes[step->end_node].call = static_cast<int>(graph_.calls.size());
      }
      graph_.calls.emplace_back();
      graph_.measured.transfer_ns.push_back(std::max(0.0, Median(lengths_ns) - longest_ns));
    }
  }

 private:
  struct Links {
    int entered = kNone;        // The node at which the call begins.
    int ready = kNone;          // The one at which its transfer does.
    int queued_behind = kNone;  // A call that must end first.
  };

  int Add(const ReplayNode& node) {
    graph_.nodes.push_back(node);
    return static_cast<int>(graph_.nodes.size()) - 1;
  }

  void AddPointsOfCalls(const Lane& lane, std::span<const Call> calls, std::vector<Point>& points) {
    // For each GPU and communicator, the last call and when it was issued.
    std::map<std::pair<int, uint64_t>, std::pair<int, int64_t>> queues;
    for (const Call& call : calls) {
      const auto index = static_cast<int>(&call - graph_.calls.data());
      const Collective& event = *call.event;
      const Direction direction = directions_.Of(event);
      int64_t issued_ps = event.start_ps;
      if (event.device != Collective::kOnHost && direction == Direction::kCollective) {
        // Gradient buckets pile up behind one that waits for a late rank. When each was issued does
        // not show, so it is taken to be as early as can be.
        const auto [last, is_first] = queues.try_emplace({event.device, event.communicator});
        const int64_t gap_ps =
            is_first ? -1 : event.start_ps - graph_.calls[last->second.first].event->end_ps;
        if (gap_ps >= 0) links_[index].queued_behind = last->second.first;
        entries_[index].is_queued = gap_ps >= 0 && gap_ps <= kQueuedWithinPs;
        if (entries_[index].is_queued) issued_ps = last->second.second;
        last->second = {index, issued_ps};
      }
      points.push_back({issued_ps, Point::kEnter, index});
      int64_t needed_ps = call.end_ps;
      if (call.is_hidden) {
        const auto step = std::ranges::lower_bound(lane.steps, needed_ps, {}, &RankStep::end_ps);
        if (step == lane.steps.end()) continue;
        needed_ps = step->end_ps;
        if (direction == Direction::kReceive && event.device != Collective::kOnHost) {
          needed_ps = std::min(needed_ps,
                               ExposureOf(profile_.processes[lane.process], event).work_until_ps);
        }
      }
      points.push_back(
          {needed_ps, needed_ps > issued_ps ? Point::kLeave : Point::kLeaveAtOnce, index});
    }
  }

  void AddNodes(const std::vector<Point>& points, WorkMeter meter, Lane& lane) {
    std::vector<double>& work_ns = graph_.measured.work_ns;
    int last = lane.start_node = Add({.measured_ps = lane.steps[0].start_ps});
    int step_start = static_cast<int>(work_ns.size());
    std::vector<std::pair<int, double>> in_segment;  // Nodes, with the work before each.
    for (const Point& point : points) {
      last = Add({.after_work = last, .measured_ps = point.time_ps});
      in_segment.emplace_back(last, meter.NsUntil(point.time_ps));
      if (point.kind == Point::kLeave || point.kind == Point::kLeaveAtOnce) {
        graph_.nodes[last].call = point.index;
        continue;
      }
      if (point.kind == Point::kEnter) {
        links_[point.index].entered = last;
        // Which ranks show an inferred call varies, and their segments must stay alike.
        if (static_cast<size_t>(point.index) >= recorded_) continue;
      }
      double sum_ns = 0;
      for (const auto& [node, ns] : in_segment) sum_ns += ns;
      for (const auto& [node, ns] : in_segment) {
        graph_.nodes[node].segment = static_cast<int>(work_ns.size());
        graph_.nodes[node].share = static_cast<float>(sum_ns > 0     ? ns / sum_ns
                                                      : node == last ? 1
                                                                     : 0);
      }
      in_segment.clear();
      if (point.kind == Point::kEnter)
        entries_[point.index].segment = static_cast<int>(work_ns.size());
      work_ns.push_back(sum_ns);
      if (point.kind == Point::kEnter) continue;
      RankStep& step = lane.steps[point.index];
      step.first_segment = std::exchange(step_start, static_cast<int>(work_ns.size()));
      step.segments = step_start - step.first_segment;
      if (graph_.basis != JobGraph::Basis::kMeetings) {
        last = Add({.after_work = last, .measured_ps = point.time_ps});
      }
      step.end_node = last;
    }
    // The lane may still wait for a call when its last step ends.
    lane.steps.back().end_node = last;
  }

  const Profile& profile_;
  JobGraph& graph_;
  Directions directions_;
  std::vector<Links> links_;        // By call.
  size_t recorded_;                 // How many of the calls were not inferred.
  std::vector<CallEntry> entries_;  // By call.
};

}  // namespace

double Times::TotalOf(const Segments& part) const {
  const std::span<const double> segments = WorkOf(part);
  return std::accumulate(segments.begin(), segments.end(), 0.0);
}

std::span<const Call> CallsOfLane(std::span<const Call> calls, int lane) {
  return {std::ranges::lower_bound(calls, lane, {}, &Call::lane),
          std::ranges::upper_bound(calls, lane, {}, &Call::lane)};
}

int64_t FoldedUntilPs(const Profile& profile, const Job& job) {
  const size_t most_calls = kMostCallsReplayed / std::max<size_t>(job.members.size(), 1) + 1;
  int64_t until_ps = INT64_MIN;
  for (const int i : job.members) {
    const ProcessProfile& process = profile.processes[i];
    if (process.folding) until_ps = std::max(until_ps, process.folding->until_ps);
    if (process.collectives.size() > most_calls && !process.steps.empty()) {
      until_ps = std::max(
          until_ps, process.collectives.rbegin()[static_cast<std::ptrdiff_t>(most_calls)].start_ps);
    }
  }
  return until_ps;
}

JobGraph BuildJobGraph(const Profile& profile, const Job& job, const Interval& time) {
  JobGraph graph{.is_folded = time.start_ps < FoldedUntilPs(profile, job)};
  ChooseLanes(profile, job, time, graph);
  if (graph.lanes.empty()) return graph;
  for (Lane& lane : graph.lanes) {
    if (!graph.is_folded) break;
    // A rank with fewer calls than the others may have kept all of its own.
    const ProcessProfile& process = profile.processes[lane.process];
    lane.folding = process.folding ? *process.folding : FoldingOf(profile, process);
  }
  if (graph.is_folded && ShowsWaits(graph)) {
    graph.basis = JobGraph::Basis::kWaits;
    graph.clocks = LaneClocks(profile, graph);
    AssignRoles(profile, job, graph);
  } else {
    FindMeetings(profile, job, graph);
    AssignRoles(profile, job, graph);
    FindBlocking(profile, graph);
    if (!graph.is_folded) InferMeetings(profile, graph);
  }
  GraphBuilder builder(profile, graph);
  for (int i = 0; i < std::ssize(graph.lanes); ++i) builder.AddLane(i);
  FindStretches(profile, builder.entries(), graph);
  if (graph.basis == JobGraph::Basis::kMeetings) {
    builder.JoinInMeetings();
  } else {
    builder.JoinAtStepEnds();
  }
  OrderNodes(graph);
  return graph;
}

}  // namespace planetrace::report
